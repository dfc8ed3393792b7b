"""The manual's examples print what the manual says, and its links lead somewhere."""

import os
import re
import sys

import pytest

from support import ROOT, need_torch, need_two_cores

PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, output, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, (code, output) in enumerate(
        re.findall(r"(?s)```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", page.read_text())
    )
]


@pytest.mark.parametrize(("code", "output"), EXAMPLES)
def test_an_example_prints_what_its_page_says(script, code, output):
    need_two_cores()
    if "import torch" in code:
        need_torch()
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    no_sensors = {"RHAPSODY_SYSFS": os.getcwd()} if "PowerBudget" in code else {}
    assert output and script(code, env={"PATH": path} | no_sensors).stdout == output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / target).exists()
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / target).read_text()) if anchor else []
        assert not anchor or anchor in [re.sub("[,']", "", heading.lower()).replace(" ", "-") for heading in headings]
