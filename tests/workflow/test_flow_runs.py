"""`rhapsody run flow.yaml`, as a user types it."""

import csv
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from support import ROOT, cli, need_lammps, need_two_cores, status, until

ODD = 'it\'s "odd"; $(touch ran) `touch ran`\n*'


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(textwrap.dedent(text).lstrip("\n"))


def run(*options, code=0, file="flow.yaml"):
    return cli("run", file, "--run-dir", "run", "--cores", 2, *options, code=code)


def ran(*options):
    run(*options)
    lines = sorted(Path("log").read_text().splitlines())
    Path("log").write_text("")
    return lines


def edit(file, old, new):
    Path(file).write_text(Path(file).read_text().replace(old, new))


def test_all_kinds_of_entries_work_together_from_another_folder():
    write(
        {
            "project/flow.yaml": """
                services:
                  scale: {model: "analysis:Scale", args: [10], cores: 0}
                tasks:
                  report: {function: "analysis:report", after: [md, score, copy], kwargs: {table: "{md.table}"}}
                  md:
                    command: printf '%s|' {T} {note} 12:00:00
                    for_each: points.csv
                    sandbox: true
                    stdout: out
                  score: {function: "analysis:score", after_each: md}
                  copy:
                    shell: cat {md.workdir}/out; printf '%s|' {note} {score.result}
                    after_each: [md, score]
                policies:
                  fair_share: {weights: {md: 3}}
            """,
            "project/analysis.py": """
                import csv
                import rhapsody as rh

                class Scale:
                    def __init__(self, factor):
                        self.factor = factor

                    def __call__(self, xs):
                        return [self.factor * x for x in xs]

                def score(T):
                    return rh.context().service("scale").call(T)

                def report(score, copy, table):
                    temperatures = [row["T"] for row in csv.DictReader(open(table))]
                    open("report", "w").write(repr([temperatures, score, [done.stdout for done in copy]]))
            """,
        }
    )
    with open("project/points.csv", "w", encoding="utf-8-sig", newline="") as table:
        csv.writer(table, delimiter=";").writerows([["Runs"], [], ["T", "note"], ["1.50", ODD], ["2", "no"]])
    assert "7 tasks would run" in run("--dry-run", file="project/flow.yaml").stdout and not Path("run").exists()
    run(file="project/flow.yaml")
    printed = [f"1.50|{ODD}|12:00:00|{ODD}|15.0|", "2|no|12:00:00|no|20|"]
    assert Path("project/report").read_text() == repr([["1.50", "2"], [15.0, 20], printed])
    assert not list(Path().rglob("ran"))


def test_a_failure_exits_1_names_its_row_and_spares_the_others():
    write(
        {
            "flow.yaml": """
                tasks:
                  try: {shell: "echo no luck >&2; exit {code}", for_each: {code: [0, 3]}}
                  then: {command: "touch {code}", after_each: try}
            """
        }
    )
    said = run(code=1).stderr
    assert "task 2 (code=3) exited with code 3" in said and "no luck" in said and "Traceback" not in said
    assert "then: 1 task of 2 did not run" in said
    assert Path("0").exists() and not Path("3").exists()


@pytest.mark.parametrize(("field", "message"), [("rank: 2", "Did you mean 'ranks'?"), ("cores: 3", "3 cores")])
def test_bad_input_exits_2_and_starts_nothing(field, message):
    write({"flow.yaml": f"tasks:\n  first: {{command: touch ran}}\n  second: {{command: ls, {field}}}"})
    said = run(code=2).stderr
    assert "flow.yaml:3: tasks.second: " in said and message in said and "Traceback" not in said
    assert not Path("ran").exists()


def test_a_run_that_is_stopped_exits_75_and_goes_on():
    write(
        {
            "flow.yaml": """
                tasks:
                  quick: {shell: echo quick >> log}
                  slow: {shell: "test -e started || { touch started; sleep 60; }; echo slow >> log", after: quick}
                  last: {shell: echo last >> log, after: slow}
            """
        }
    )
    command = [sys.executable, "-m", "rhapsody", "run", "flow.yaml", "--run-dir", "run"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first:
        until(Path("started").exists)
        first.send_signal(signal.SIGUSR1)
        said = first.communicate()[1]
    assert first.returncode == 75 and "Traceback" not in said and "failed" not in said, said
    run()
    assert Path("log").read_text().split() == ["quick", "slow", "last"]


def test_only_what_has_changed_runs_again():
    write(
        {
            "flow.yaml": """
                tasks:
                  md:
                    shell: echo md {T} >> {folder}/log; echo {T} > out
                    for_each: {T: [1, 2], folder: [FOLDER]}
                    sandbox: true
                  each: {shell: "echo each $(cat {md.workdir}/out) >> log", after_each: md}
                  all: {shell: "test -s {md.table} && echo all >> log", after: md}
                  fit: {function: "analysis:fit", for_each: {n: [1]}}
                  script: {command: "bash script.sh {n}", for_each: {n: [1]}}
                  read: {shell: cat input >> log, inputs: [input]}
            """.replace("FOLDER", str(Path.cwd())),
            "analysis.py": """
                def word():
                    return "fit"

                def fit(n):
                    print(word(), n, file=open("log", "a"), flush=True)
            """,
            "script.sh": "echo script $1 >> log",
            "input": "input\n",
        }
    )
    assert ran() == ["all", "each 1", "each 2", "fit 1", "input", "md 1", "md 2", "script 1"]
    edit("flow.yaml", "tasks:\n", "# A comment\ntasks:\n  new: {shell: echo new >> log}\n")
    edit("flow.yaml", "sandbox: true", "sandbox: true\n    timeout: 1h\n    retries: 1\n    priority: 1")
    edit("analysis.py", "def word", "# A comment\ndef word")
    assert ran() == ["new"]
    edit("flow.yaml", "[1, 2]", "[0, 1, 2]")
    edit("analysis.py", '"fit"', '"better fit"')
    edit("script.sh", "script", "other script")
    edit("input", "input", "other input")
    assert ran() == ["all", "better fit 1", "each 0", "md 0", "other input", "other script 1"]
    edit("flow.yaml", "echo {T} > out", "echo {T}0 > out")
    assert ran() == ["all", "each 00", "each 10", "each 20", "md 0", "md 1", "md 2"]
    assert len(ran("--fresh")) == 11


def test_a_table_that_is_saved_again_with_a_new_row_runs_only_that_row():
    write(
        {
            "flow.yaml": """
                tasks:
                  md: {shell: "echo md {T} >> log", for_each: points.csv}
                  sample: {shell: "echo sample | tee -a log", stdout: "{T}.out", for_each: points.csv}
            """,
            "points.csv": "T\n1.0\n2.0\n",
        }
    )
    assert ran() == ["md 1.0", "md 2.0", "sample", "sample"]
    assert ran() == []
    Path("points.csv").write_bytes("note;T\r\nnew;0.5\r\n;2.0\r\n;1.0\r\n".encode("utf-8-sig"))
    assert ran() == ["md 0.5", "sample"]
    assert [Path(f"{T}.out").read_text() for T in ("0.5", "1.0", "2.0")] == ["sample\n"] * 3


def test_a_function_that_only_its_own_environment_can_import_is_followed_too():
    write(
        {
            "flow.yaml": "tasks: {a: {function: 'needy:note', setup: export PYTHONPATH=$PWD/extra}}",
            "needy.py": "import special\ndef note():\n    print('one', file=open('log', 'a'), flush=True)",
            "extra/special.py": "",
        }
    )
    run()
    Path("needy.py").write_text(Path("needy.py").read_text().replace("one", "another"))
    run()
    assert Path("log").read_text().split() == ["one", "another"]


def test_the_lammps_sweep_finds_the_known_energy():
    need_lammps()
    need_two_cores()
    shutil.copytree(ROOT / "examples/sweep", "sweep", ignore=shutil.ignore_patterns("results.csv"))
    run(file="sweep/flow.yaml")
    with open("sweep/results.csv") as results:
        energy = {(row["T"], row["density"]): float(row["energy"]) for row in csv.DictReader(results)}
    assert len(energy) == 4 and status("run")["tasks"]["done"] == 5
    assert energy["0.85", "0.776"] == pytest.approx(-5.5121, abs=0.03)
    assert energy["0.85", "0.876"] < energy["0.85", "0.776"] < energy["1.50", "0.776"]


def test_a_file_that_a_script_spells_with_a_placeholder_counts_for_resume():
    flow = """
        tasks:
          read: {shell: "cat x{n}.dat >>log", for_each: {n: [1, 2]}}
          set_up: {shell: "echo $A >>log", setup: "source {e}.env", for_each: {e: [a]}}
    """
    write({"flow.yaml": flow, "x1.dat": "one\n", "x2.dat": "two\n", "a.env": "export A=old"})
    assert ran() == ["old", "one", "two"]
    write({"x1.dat": "first\n", "a.env": "export A=newer"})
    assert ran() == ["first", "newer"]
