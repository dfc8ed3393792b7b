"""The dashboard and the report, in Chromium."""

import csv
import json
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from served import gated, out_of_time, serving
from support import cli, need

MARKUP = """</script><img src=x onerror="document.title='ran'"><!--"""
FORMULA = '=HYPERLINK("a"),\n"b"'
COLOURS = """canvas => {
    const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return [...new Set(new Uint32Array(data.buffer))].map(c => `rgb(${c & 255}, ${c >> 8 & 255}, ${c >> 16 & 255})`);
}"""


@pytest.fixture(scope="module")
def browser():
    need("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    """It must raise nothing, and load nothing but itself and the API."""
    page, errors, requests = browser.new_page(viewport={"width": 1280, "height": 800}), [], []
    expect.set_options(timeout=30_000)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    yield page
    assert not errors and page.title() != "ran" and not page.locator("img").count()
    assert all(re.match(r"file:.*\.html$|http://127\.0\.0\.1:\d+/($|#|v1/)", url) for url in requests), requests
    assert not any("rhread" in url.partition("#")[0] for url in requests)
    page.close()


@pytest.fixture(scope="module")
def busy(api):
    api.ask("PUT", "policies", {"power_budget": {"watts": 900, "node_watts": 100, "core_watts": 50}})
    api.ask("POST", "services", {"name": "double", "model": "work:Times", "cores": 0}, 201)
    api.ask("POST", "services/double/call", 1)
    api.post([{"name": "small", "function": "work:echo"}] * 40)
    api.run({"name": FORMULA, "command": "sleep 0.5"})
    api.run({"name": MARKUP, "shell": 'sleep 0.5; echo "$1"; exit 1', "args": [MARKUP]})
    return api


def shows_the_run(page):
    expect(page.locator("#legend")).to_contain_text(MARKUP)
    titles = ["Cores in use", "Power", "Service double: calls in its queue", "Service double: time to answer"]
    expect(page.locator("#charts h2")).to_have_text(titles)
    colour = page.locator("#legend li", has_text="onerror").locator(".swatch").evaluate("one => one.style.background")
    assert colour in page.locator("#nodes").evaluate(COLOURS)
    expect(page.locator("#shares")).to_contain_text("Idle: no task had been submitted")
    expect(page.locator("#shares")).to_contain_text("Attempts that failed")
    page.select_option("#name-filter", "small")
    for first, last in ((1, 15), (16, 30), (31, 40)):
        expect(page.locator("#task-count")).to_contain_text(f"{first} to {last} of 40")
        if last < 40:
            page.click("#older")
    expect(page.locator("#older")).to_be_disabled()
    page.select_option("#name-filter", "")
    page.select_option("#state-filter", "failed")
    expect(page.locator("#tasks td.name")).to_have_text([MARKUP])
    page.click("#tasks tr")
    expect(page.locator("#task-why")).to_contain_text("exited with code 1")
    expect(page.locator("#task-texts")).to_contain_text(MARKUP)
    page.keyboard.press("Escape")
    page.set_viewport_size({"width": 360, "height": 740})
    expect(page.locator("th", has_text="Why")).to_be_hidden()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_dashboard_asks_for_a_token_and_shows_the_run(busy, page):
    page.goto(busy.access["url"])
    expect(page.locator("main")).to_be_hidden()
    for token, trouble in [("wrong é", "not one of this job's tokens"), (f' "{busy.access["read_token"]}",', None)]:
        page.fill("#token", token)
        page.press("#token", "Enter")
        if trouble:
            expect(page.locator("#trouble")).to_contain_text(trouble)
    expect(page.locator("#run-state")).to_have_text("running")
    shows_the_run(page)


def test_the_report_shows_the_same_from_one_file(busy, page):
    assert cli("report", busy.run_dir).stdout == f"{busy.run_dir}/report.html\n"
    shutil.move(busy.run_dir / "report.html", "moved.html")
    page.goto(Path("moved.html").absolute().as_uri())
    shows_the_run(page)


def test_names_stay_text_in_the_exports(busy):
    rows = list(csv.DictReader(cli("report", busy.run_dir, "--format", "csv").stdout.splitlines(keepends=True)))
    assert [row["name"] for row in rows] == ["small"] * 40 + [f"'{FORMULA}", MARKUP]
    tasks = json.loads(cli("report", busy.run_dir, "--format", "json").stdout)["tasks"]
    assert [(task["name"], task["reason"]) for task in tasks[-2:]] == [(FORMULA, None), (MARKUP, "exit")]
    assert [float(row["seconds"]) for row in rows] == [task["seconds"] for task in tasks]


def test_the_dashboard_follows_a_task_and_says_when_the_run_is_gone(page):
    with serving(code=75) as api:
        api.post({"command": "true"}, wait=60)
        out_of_time(api)
    with serving() as api:
        page.goto(f"{api.access['url']}/#token={api.access['read_token']}")
        expect(page.locator("#tasks td.state")).to_have_text(["done"])
        assert "token" not in page.url
        api.post([gated("gate", cores=2), {"command": "echo second", "cores": 2}])
        expect(page.locator("#tasks td.state")).to_have_text(["ready", "running", "done"])
        page.click("#tasks tr")
        expect(page.locator("#task-why")).to_contain_text("waits for 2 cores")
        Path("gate").touch()
        expect(page.locator("#task-texts pre").first).to_have_text("second\n")
        page.keyboard.press("Escape")
        page.select_option("#job", "1")
        expect(page.locator("#legend")).to_have_text("true")
    expect(page.locator("#trouble")).to_contain_text("does not answer")
