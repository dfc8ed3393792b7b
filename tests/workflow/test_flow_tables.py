"""A table as a spreadsheet saves it gives the same tasks as a clean one, or a message."""

from itertools import product
from pathlib import Path

import pytest

from rhapsody.workflow import sweeps

FLOW = "tasks: {a: {command: 'echo {name} {T}', for_each: points.csv}}"
TITLES = ["", "Runs of May\n\n", "Runs of May|\n|\n", "Runs, with notes; draft\nby|Ada\n", "# exported\n", "sep=|\n"]


@pytest.mark.parametrize(("delimiter", "title"), list(product(",;\t", TITLES)))
def test_the_way_of_saving_makes_no_difference(argvs, delimiter, title):
    bodies = [
        'name|T\n"Zoë, a; b"|1.10\nno|010\n',
        ' name | T \n\n"Zoë, a; b"| 1.10\n|\nno |010\n|\n\n',
        '"name"|"T"||\n"Zoë, a; b"|"1.10"||\n"no"|"010"||',
        '|T|unused|name\n|1.10||"Zoë, a; b"\n|010|x|no\n',
    ]
    for body, end, encoding in product(bodies, ["\n", "\r\n", "\r"], ["utf-8", "utf-8-sig"]):
        Path("points.csv").write_bytes((title + body).replace("|", delimiter).replace("\n", end).encode(encoding))
        assert argvs(FLOW) == [["echo", "Zoë, a; b", "1.10"], ["echo", "no", "010"]], (body, end, encoding)


def test_quoted_cells_keep_all_that_they_hold(argvs):
    Path("points.csv").write_text('name,T\n" a ""b""\n$(c) ",1\n')
    assert argvs(FLOW) == [["echo", ' a "b"\n$(c) ', "1"]]


def test_a_single_column_with_a_title_and_a_header_with_a_space(argvs):
    Path("points.csv").write_text("Temperatures\n\nT (K)\n1.5\n2\n")
    assert argvs("tasks: {a: {command: 'echo {T (K)}', for_each: points.csv}}") == [["echo", "1.5"], ["echo", "2"]]


@pytest.mark.parametrize(
    ("content", "line", "message"),
    [
        (b"", 1, "the table is empty"),
        (b"name,T\n", 1, "a header but no rows"),
        (b"name,T,T\na,1,2\n", 1, "two columns are named 'T'"),
        (b"name,T\na,1\nb\n", 3, "ends before the column 'T'"),
        (b"name,T\na,1,5\n", 2, "has 3 cells, but the header on line 1 has 2"),
        (b"name,T\na,1\nname,T\nb,2\n", 3, "repeats the header"),
        (b'name,T\n"a,1\nb,2\n', 2, "must end with one"),
        ("name,T\nZoë,1\n".encode("cp1252"), 2, "Save the table as CSV UTF-8"),
        ("name\tT\na\t1\n".encode("utf-16"), 1, "Save the table as CSV UTF-8"),
        (b"PK\x03\x04\x14\x00", 1, "Save the table as CSV UTF-8"),
        (b"name,T\n" + b"a,1\n" * 11, 12, "more than 10 rows"),
    ],
)
def test_a_bad_table_is_told_with_its_line(refusal, monkeypatch, content, line, message):
    monkeypatch.setattr(sweeps, "MOST_TASKS", 10)
    Path("points.csv").write_bytes(content)
    said = refusal(FLOW)
    assert f"points.csv:{line}: " in said and message in said


def test_a_missing_column_and_a_bad_value_lead_to_the_table(refusal):
    Path("points.csv").write_text("name,t\na,1\nb,x\n")
    assert "unknown placeholder {T}. Did you mean {t}?" in refusal(FLOW)
    assert "points.csv:3" in refusal("tasks: {a: {command: echo, ranks: {t}, for_each: points.csv}}")


@pytest.mark.parametrize(
    ("rows", "note"),
    [
        ("a;1\nb;2.5\nc;1e3", None),
        ("a;x\nb;y\nc;1", None),
        ("a;1\nb;\nc;3", "3: T is empty"),
        ("a;1,5\nb;2,5", "2: T is '1,5'"),
        ("a;1\nb;1,234.5", "3: T is '1,234.5'"),
        ("-;K\na;1\nb;2", "2: T is 'K', but a number in most rows"),
        ("a;1\nb;2\nTotal;3", "4: this row starts with 'Total'"),
    ],
)
def test_what_may_not_be_meant_is_pointed_out(loaded, rows, note):
    Path("points.csv").write_text(f"name;T\n{rows}")
    assert [f"points.csv:{note}" in said for said in loaded(FLOW).notes] == ([True] if note else [])
