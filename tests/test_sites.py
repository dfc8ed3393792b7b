"""Site profiles: reading them, and what a session takes from them."""

import re
from pathlib import Path

import pytest

import rhapsody as rh
from rhapsody.messages.allocation import NodeInfo, Site
from rhapsody.node.machine import with_binding
from rhapsody.slurm.profile import load_profile, site_names
from support import ROOT

OURS = """version = 1
partition = "gpu"
gpus = 2
binding = ["4-7", "0-3"]
mpi = { openmpi = "pmix_v4" }
step_options = ["--network=no_vni"]
local_disk = "$SCRATCH"
max_steps = 20
poll_seconds = "2 min"

[[limits]]
max_nodes = 4
time = 90
"""


def profile(text):
    Path("ours.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_profile("ours.toml")


@pytest.mark.parametrize("saved", [OURS, "\ufeff" + OURS.replace("\n", "\r\n"), OURS.replace("= 20", '= " 20"')])
def test_a_users_own_profile_is_read(saved):
    ours = profile(saved)
    assert ours.site == Site("ours", {"openmpi": "pmix_v4"}, ("--network=no_vni",), "$SCRATCH", 20, 120)
    assert [(limit.max_nodes, limit.minutes) for limit in ours.limits] == [(4, 90)]
    assert ours.binding == (range(4, 8), range(4))


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("version = 1", "", "ours.toml:1: the format's version is missing. Start the file with `version = 1`"),
        ("version = 1", "version = 2\nnew = 1", "ours.toml:1: version: this Rhapsody reads version 1, not 2. Upgrade"),
        ("partition", "partiton", "ours.toml:2: partiton: unknown key. Did you mean 'partition'?"),
        ('"gpu"', "gpu", 'ours.toml:2: Invalid value. A profile is TOML: write `key = value`, with text in "straight'),
        ('"gpu"', '"a\\nb"', "ours.toml:2: partition: '--partition=a\\nb' has a line break"),
        ("gpus = 2", "gpus = 2\ngpus = 3", "ours.toml:4: Cannot overwrite a value. Give each key once"),
        ("gpus = 2", "gpus =\xa02", "ours.toml:3: Invalid value. This line has a no-break space"),
        ("gpus = 2", "gpus = 3", "ours.toml:4: binding: give one range of CPUs for each GPU: gpus is 3, and this has"),
        ('"4-7"', '"7-4"', "ours.toml:4: binding: '7-4' is not a range of CPUs, such as '8-15'"),
        ("openmpi", "open_mpi", "ours.toml:5: mpi.open_mpi: unknown key. Did you mean 'openmpi'?"),
        ("--network", "network", "ours.toml:6: step_options: 'network=no_vni' is not an option. Give one such as"),
        ("$SCRATCH", "scratch", "ours.toml:7: local_disk: 'scratch' is not an absolute path"),
        ("= 20", "= 0", "ours.toml:8: max_steps: give a whole number of"),
        ("2 min", "often", "ours.toml:9: poll_seconds: 'often' is not a duration"),
        ("time = 90", "", "ours.toml:11: limits: a limit needs a time"),
        ("time = 90", "time = 90\ncores = 8", "ours.toml:14: limits.cores: unknown key."),
        ("time = 90", "time = 90\n[[limits]]\ntime = 0", "ours.toml:15: limits.time: '0' is not a time limit"),
    ],
)
def test_a_mistake_is_reported_with_file_line_cause_and_fix(right, wrong, message):
    with pytest.raises(rh.SpecError) as raised:
        profile(OURS.replace(right, wrong))
    assert str(raised.value).startswith(message)


def test_the_manual_agrees_with_the_profiles():
    page = (ROOT / "docs/sites.md").read_text()
    assert profile(re.search(r"(?s)```toml\n(.*?)```", page)[1]).site.max_steps == 50
    for name in set(site_names()) - {"generic"}:
        built_in = load_profile(name)
        assert built_in.untested
        row = re.search(rf"(?m)^\| `{name}` \| {built_in.cores} cores, {built_in.gpus} GPUs .*", page)[0]
        assert f"| `{built_in.site.local_disk}` | {built_in.site.max_steps or ''}" in row


def test_a_profile_in_another_encoding_is_refused():
    with pytest.raises(rh.SpecError, match="Save it as UTF-8"):
        profile(OURS.encode("utf-16"))


def test_a_session_refuses_a_site_that_it_cannot_read(monkeypatch):
    monkeypatch.setenv("RHAPSODY_SITE", "lummi")
    with pytest.raises(rh.SpecError, match=r"RHAPSODY_SITE: unknown site 'lummi'. Did you mean 'lumi'\?"):
        rh.Session(cores=1)


def test_the_binding_puts_each_of_frontiers_gpus_beside_its_seven_cores():
    cores = tuple((cpu, cpu + 64) for cpu in range(64) if cpu % 8)
    binding = load_profile("frontier").binding
    node = with_binding(NodeInfo("n", cores, tuple("01234567")), binding)
    assert [cores[near[0]][0] for near in node.gpu_cores] == [49, 57, 17, 25, 1, 9, 33, 41]
    assert {len(near) for near in node.gpu_cores} == {7}
    part = NodeInfo("n", cores, ("0", "1"))
    assert with_binding(part, binding) == part  # Slurm numbers the GPUs of part of a node anew
