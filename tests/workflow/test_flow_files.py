"""What a workflow file means, and what is said about a wrong one."""

from pathlib import Path

import pytest

from rhapsody.errors import SpecError
from rhapsody.workflow import load

TYPED = ["12:00:00", "010", "1.10", "1e3", "no", "2026-01-02", "0x1F", "1_000", ".inf", "~", "null", "True", "+1", "="]
TASK = "tasks:\n  a:\n    command: echo\n"
FUNCTIONS = """
def fit(T, label: str, md=None, scale=1): ...
def anything(*args, **kwargs): ...
class Model:
    def __init__(self, size=1): ...
    def __call__(self, xs): ...
"""


@pytest.mark.parametrize("value", TYPED)
def test_a_value_arrives_as_it_was_typed(calls, value):
    [call] = calls(f"""
        tasks:
          a:
            command: [echo, {value}, "{{v}}"]
            args: [{value}]
            env: {{A: {value}, B: {{v}}}}
            sandbox: true
            files: {{f: {value}}}
            for_each: {{v: [{value}]}}
    """)
    assert [*call.spec.command, *call.args] == ["echo", value, value, value]
    assert (call.spec.env, call.spec.files) == ({"A": value, "B": value}, {"f": value})


def test_a_command_is_split_before_it_is_filled_and_other_braces_survive(argvs):
    assert argvs("""
        tasks:
          a:
            command: awk '{print $1}' "two words" -x={v} ${v} {} {{v}} '{print}' {1,2} '>'
            for_each: {v: ["a 'b' {v}"]}
    """) == [["awk", "{print $1}", "two words", "-x=a 'b' {v}", "${v}", "{}", "{v}", "{print}", "{1,2}", ">"]]


@pytest.mark.parametrize(
    ("sweep", "values"),
    [
        ("{v: {from: 1, to: 3}}", "1 2 3"),
        ("{v: {from: 0.1, to: 0.3, step: 0.1}}", "0.1 0.2 0.3"),
        ("{v: {from: 1, to: 1.625, step: 0.25}}", "1.00 1.25 1.50"),
        ("{v: {from: 0.5, to: -0.5, step: -0.5}}", "0.5 0.0 -0.5"),
        ("{v: {from: 008, to: 010}}", "008 009 010"),
        ("{v: {from: 1e3, to: 2e3, step: 5e2}}", "1000 1500 2000"),
        ("{v: [a, b], w: [1, 2]}", "a a b b"),
        ("[{v: a, w: 1}, {w: 2, v: b}]", "a b"),
    ],
)
def test_a_sweep_gives_its_values(argvs, sweep, values):
    assert [argv[1] for argv in argvs(f"{TASK}    args: {{v}}\n    for_each: {sweep}")] == values.split()


def test_fields_take_placeholders_anchors_and_units(calls):
    _, call = calls("""
        x-usual: &usual {timeout: 12:00:00, estimate: 4:00, memory: 1.5G, retries: 1}
        tasks:
          a:
            <<: *usual
            command: lmp
            retries: 2
            ranks: {n}
            stdout: n{n}.log
            priority:
            restart: {signal: USR1, grace: 2-12, when: "r{n}.*", args: "-r {file} -n {n}"}
            for_each: {n: [2, 4]}
    """)
    spec = call.spec
    assert (spec.timeout, spec.estimate, spec.memory, spec.retries) == (43200, 240, 1536 << 20, 2)
    assert (spec.ranks, spec.stdout, spec.priority) == (4, "n4.log", 0)
    assert (spec.restart.grace, spec.restart.when) == (60 * 3600, "r4.*")
    assert spec.restart.args == ("-r", "{file}", "-n", "4")


def test_a_memory_that_slurm_would_read_otherwise_is_pointed_out(loaded):
    [note] = loaded(f"{TASK}    memory: 24000").notes
    assert note.startswith("flow.yaml:4: memory is only 23.44 KiB")
    assert not loaded(f"{TASK}    memory: 24000M").notes


def test_a_no_break_space_is_kept_in_quotes_and_pointed_out_in_a_script(loaded, argvs):
    assert argvs("tasks:\n  a:\n    command: echo '1\xa0K'") == [["echo", "1\xa0K"]]
    [note] = loaded("tasks:\n  a:\n    shell: |\n      ls\n      ls\xa0-l").notes
    assert note.startswith("flow.yaml:5: shell has a no-break space")


def test_a_function_gets_numbers_and_what_it_names(calls):
    Path("mine.py").write_text(FUNCTIONS)
    [call] = calls("""
        tasks:
          fit: {function: "mine:fit", after: md, for_each: {T: [1.10], label: [1.10], unused: [0]}}
          md: {command: lmp, for_each: {seed: [1, 2]}}
    """)
    assert call.kwargs == {"T": 1.1, "label": "1.10", "md": ["RESULT:md"] * 2}
    [call] = calls("""
        tasks:
          a:
            function: mine:anything
            args: [1, "1", 1e3, 010, no, true, null, 12:00:00, "{n}", "n{n}", {deep: ["{n}"]}]
            for_each: {n: [7]}
    """)
    assert repr(call.args) == repr([1, "1", 1000.0, "010", "no", True, None, "12:00:00", 7, "n7", {"deep": [7]}])


def test_after_each_pairs_tasks_by_their_parameters(argvs):
    first = "tasks:\n  md: {command: lmp, workdir: '/{T}/{s}', for_each: {T: [1, 2], s: [a, b]}}\n"
    then = "  then: {command: 'cat {md.workdir}/log', "
    assert argvs(first + then + "after_each: md}") == [["cat", f"/{T}/{s}/log"] for T in "12" for s in "ab"]
    assert argvs(first + then + "after_each: md, for_each: {T: [2]}}") == [["cat", "/2/a/log", "/2/b/log"]]
    assert argvs(first + then + "after: md}") == [["cat", "/1/a/log", "/1/b/log", "/2/a/log", "/2/b/log"]]


BOMB = "x-0: &a0 [x, x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]\n" for n in range(1, 20)
)
MERGE_BOMB = "x-0: &a0 {k: v}\n" + "".join(f"x-{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 60))
THOUSANDS = "for_each: {n: {from: 1, to: 4000}}"

MISTAKES = [
    ("", 1, "the file is empty"),
    ("- a", 1, "expected a mapping"),
    ("tasks:", 1, "there are no tasks"),
    (f"{TASK}version: 2", 4, "reads version 1"),
    (f"{TASK}task: {{}}", 4, "unknown key 'task'. Did you mean 'tasks'?"),
    (f"{TASK}    rank: 2", 4, "tasks.a: unknown field 'rank'. Did you mean 'ranks'?"),
    (f"{TASK}    walltime: 12:00:00", 4, "unknown field 'walltime'. Did you mean 'timeout'?"),
    (f"{TASK}    cpus: 2", 4, "Did you mean 'cores'?"),
    (f"{TASK}    restart:\n      when: x\n      sigal: TERM", 6, "Did you mean 'signal'?"),
    (f"{TASK}    restart:\n      when: x\n      args: y\n      signal: NONE", 7, "'NONE' is not a signal"),
    (f"{TASK}    command: ls", 4, "duplicate key 'command', which line 3 has too"),
    (f"{TASK}  a: {{command: ls}}", 4, "duplicate key 'a'"),
    (f"{TASK}    shell: ls", 4, "exactly one of"),
    (f"{TASK}    ranks: two", 4, "a whole number"),
    (f"{TASK}    timeout: soon", 4, "'soon' is not a duration"),
    (f"{TASK}    memory: 1,5G", 4, "'1,5G' is not a size"),
    (f"{TASK}    files: {{a: b}}", 4, "`sandbox: true`"),
    (f"{TASK}    runtime: nowhere", 4, "no runtime 'nowhere'"),
    (f"{TASK}    after: [a]", 4, "a cycle, in which no task can start: a after a"),
    (f"{TASK}    after: b\n  b: {{command: ls, after_each: a}}", 5, "b after a after b"),
    (f"{TASK}  melt: {{command: ls}}\n  b:\n    command: ls\n    after:\n      - a\n      - mlt", 9, "mean 'melt'?"),
    (f"{TASK}    args: {{t}}\n    for_each: {{T: [1]}}", 4, "unknown placeholder {t}. Did you mean {T}?"),
    (f"{TASK}    args: '{{T:.2f}}'\n    for_each: {{T: [1]}}", 4, "Write {T}"),
    ("tasks:\n  a:\n    shell: |\n      ls\n      echo {T}", 5, "Declare it in for_each"),
    (f"{TASK}  b: {{command: 'ls {{a.workdir}}'}}", 4, "Name 'a' in this task's after"),
    (f"{TASK}  b: {{command: 'ls {{a.result}}', after: a}}", 4, "'a' is not a function"),
    (f"{TASK}    ranks: {{n}}\n    for_each: {{n: [1, x]}}", 4, "This is the task with n=x"),
    (f"{TASK}    stdout: log\n    for_each: {{n: [1, 2]}}", 4, "would overwrite"),
    (f"{TASK}    for_each: {{n: []}}", 4, "has no values"),
    (f"{TASK}    for_each: [1, 2]", 4, "need a name"),
    (f"{TASK}    for_each: {{n: {{from: 3, to: 1}}}}", 4, "Give a step below 0"),
    (f"{TASK}    for_each: {{n: {{from: 1, to: 3, step: 0}}}}", 4, "Give a step above 0"),
    (f"{TASK}    for_each: {{n: {{start: 1, stop: 3}}}}", 4, "unknown range field 'start'"),
    (f"{TASK}    for_each: points.csv", 4, "does not exist"),
    (f"{TASK}    for_each: {{n: [1]}}\n  b: {{command: ls, after_each: a, for_each: {{n: [1.0]}}}}", 5, "n=1.0"),
    ("tasks:\n  a:\n    command: sort x > y", 3, "Use shell"),
    ("tasks:\n  a:\n    command: OMP_NUM_THREADS=2 lmp", 3, "cannot set OMP_NUM_THREADS. Put that in env"),
    ("tasks:\n  a:\n    command: echo 'x", 3, "no closing quotation"),
    ("tasks:\n  a:\n    command: {exe} -v", 3, "put the whole value in quotes"),
    ("tasks:\n  a:\n    command: echo a: b", 3, "put the whole value in quotes"),
    ("tasks:\n  a:\n\tcommand: ls", 3, "a tab indents"),
    ("tasks:\n  a:\n    command:\xa0ls\n    ranks: 2", 3, "no-break space"),
    ("tasks:\n  a:\n    command: ls\xa0-l", 3, "this command has a no-break space"),
    (f"```yaml\n{TASK}```", 1, "Markdown's. Remove it"),
    ("tasks:\n  a:\n    command: !!python/name:os.getcwd ''", 3, "YAML tag"),
    ('tasks:\n  a:\n    command: "a\\0"', 3, "NUL"),
    (f"{TASK}---\n{TASK}", 5, "a second document"),
    ("tasks:\n  a: {function: 'mine:fti'}", 2, "Did you mean 'fit'?"),
    ("tasks:\n  a: {function: 'mien:fit'}", 2, "Did you mean 'mine'?"),
    ("tasks:\n  a: {function: 'mine.py:fit'}", 2, "module:name"),
    ("tasks:\n  a: {function: 'mine:fit', for_each: {t: [1]}}", 2, "missing a required argument: 'T'"),
    (f"{TASK}services:\n  m: {{model: 'mine:Model', replica: 2}}", 5, "services.m: unknown field 'replica'"),
    (f"{TASK}services:\n  m: {{model: 'mine:Model', kwargs: {{sise: 2}}}}", 5, "It takes size"),
    (f"{TASK}policies:\n  fairshare:", 5, "Did you mean 'fair_share'?"),
    (f"{TASK}policies:\n  fair_share: {{weights: {{a: 0}}}}", 5, "a weight above 0"),
    (f"{TASK}    for_each: {{n: {{from: 0, to: 1000000}}}}", 4, "makes 1,000,001 tasks, and the most is 1,000,000"),
    (f"{TASK}    for_each: {{n: {{from: 0, to: 1e99, step: 1e-99}}}}", 4, "over 10^18 tasks"),
    (f"{TASK}    for_each: {{n: &k {{from: 1, to: 1000}}, m: *k}}\n  b: {{command: ls}}", 5, "1,000,001 tasks"),
    (f"{TASK}    {THOUSANDS}\n  b: {{command: ls, after: a, {THOUSANDS}}}", 5, "16,000,000 dependencies"),
    ("tasks:\n  a:\n    shell:\n      echo one\n      echo two", 4, "Put `|` after the colon"),
    (f"{TASK}    setup: module load a\n      module load b", 4, "one line of these lines of setup"),
    (BOMB + TASK, 6, "aliases repeat more than 1,000,000 values"),
    (MERGE_BOMB + TASK, 17, "nested more than 32 deep"),
    ("tasks: &self {a: *self}", 1, "no anchor &self ends above"),
    ("tasks: " + "[" * 100_000, 1, "nested more than 32 deep"),
]


@pytest.mark.parametrize(("text", "line", "message"), MISTAKES, ids=[message for *_, message in MISTAKES])
def test_a_mistake_is_told_with_its_file_line_and_cause(refusal, text, line, message):
    Path("mine.py").write_text(FUNCTIONS)
    said = refusal(text)
    assert said.startswith(f"flow.yaml:{line}: ") and message in said


@pytest.mark.parametrize(
    ("fields", "note"),
    [
        ("shell: 'echo ${T}', for_each: {T: [1, 2]}", "${T} is not filled in. For the parameter, write {T}"),
        ("command: 'echo {{T}}', for_each: {T: [1, 2]}", "{{T}} is not filled in"),
        ("command: 'echo {T}', for_each: {T: [1.0 1.5]}", "T has the one value '1.0 1.5'"),
        ("command: 'echo {T}', for_each: {T: [1, 2, 3]}, outputs: out", "so they will not resume"),
        ("shell: 'T={T}; echo $T', for_each: {T: ['1 2']}, outputs: out", None),
    ],
)
def test_a_likely_slip_in_a_sweep_gets_a_note(loaded, fields, note):
    assert [note in said for said in loaded(f"tasks:\n  a: {{{fields}}}").notes] == ([True] if note else [])


def test_a_file_from_windows_is_read_and_one_that_is_not_utf_8_is_named():
    text = "tasks:\r\n  a:\r\n    shell: |\r\n      echo é\r\n      ls\r\n"
    Path("flow.yaml").write_bytes(text.encode("utf-8-sig"))
    workflow = load("flow.yaml")
    assert next(workflow.steps["a"].calls(workflow.stand_ins)).spec.shell == "echo é\nls\n"
    Path("flow.yaml").write_bytes(text.encode("cp1252"))
    with pytest.raises(SpecError, match=r"flow\.yaml:4: this is not UTF-8"):
        load("flow.yaml")
