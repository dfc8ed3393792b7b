"""Campaigns that are driven from the login node, across the end of one job and the start of the next."""

import json
import re

import pytest

from support import ROOT, cli, need

PAGE = (ROOT / "docs/steering.md").read_text()
FILE, CURL = (re.search(rf"(?s)```{language}\n(.*?)```", PAGE)[1] for language in ("yaml", "sh"))
# As Slurm's warning would, while the manual's second task runs.
END_THE_FIRST_JOB = """
until rhapsody status runs/campaign 2>/dev/null | grep -q '1 done, 1 running'; do sleep 0.2; done
cp runs/campaign/api.json first.json; scancel --name=campaign --batch --signal=USR1"""


@pytest.fixture(scope="module")
def folder(cluster, tmp_path_factory):
    need("curl", "jq")
    files = tmp_path_factory.mktemp("files")
    for name, text in {"campaign.yaml": FILE, "curl.sh": CURL, "end.sh": END_THE_FIRST_JOB}.items():
        (files / name).write_text(text)
    return cluster(
        f"""cp {files}/* . && PATH=$(dirname "$python"):$PATH
        timeout 180 bash end.sh & timeout 180 "$python" "$jobs/steer_over_mcp.py" & mcp=$!
        timeout 180 bash -e curl.sh >curl.out && wait $mcp || {{ cat ./*.out; exit 1; }}
        while [ -n "$(squeue --noheader)" ]; do sleep 0.3; done; scontrol --oneliner show job >jobs"""
    )


def exit_codes(folder, name):
    return re.findall(rf"JobName={name} .* ExitCode=(\d+):", (folder / "jobs").read_text())


def test_curl_as_in_the_manual(folder):
    assert (folder / "curl.out").read_text().splitlines()[1:3] == ["done", "81"]
    assert exit_codes(folder, "campaign") == ["75", "0"]
    first = json.loads((folder / "first.json").read_text())
    assert first["url"].startswith("http://10.77.0.")
    logs = "".join(log.read_text() for log in folder.glob("slurm-*.out"))
    assert (
        f"-L 8000:{first['url'].removeprefix('http://')} {first['run']['host']}" in logs and first["token"] not in logs
    )
    events = json.loads(cli("report", folder / "runs/campaign", "--format", "perfetto").stdout)["traceEvents"]
    endings = sorted(
        (event["args"]["task"], event["ts"], event["args"]["ending"]) for event in events if event["ph"] == "X"
    )
    assert [ending for _, _, ending in endings] == ["done", "walltime", "done"]


def test_the_official_mcp_client_with_a_job_that_it_cannot_connect_to(folder):
    seen = json.loads((folder / "seen.json").read_text())
    assert seen["url"].startswith("http://127.0.0.1:") and 3000 < seen["first"]["time_left"] < 3600
    assert (seen["first"]["run"], seen["second"]["run"]) == (1, 2)
    assert (seen["between"]["tasks"]["done"], seen["between"]["tasks"]["waiting"]) == (1, 2)
    assert [task["id"] for task in seen["again"]["tasks"]] == [seen["task"]["id"]]
    assert seen["last"]["result"]["stdout"] == "256\n" and exit_codes(folder, "mcp") == ["75", "0"]
