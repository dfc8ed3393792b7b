"""The dashboard and the report are one page. It holds its style and script, and may load nothing else."""

from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files
from string import Template

from msgspec import json

_SCRIPTS = ("format.js", "charts.js", "overview.js", "tasks.js", "sources.js", "main.js")


def render(report: object) -> str:
    """Without a report's data, the page asks the API."""
    style, script = _read("page.css"), "\n".join(map(_read, _SCRIPTS))
    connects = "'none'" if report else "'self'"
    policy = f"default-src 'none'; img-src data:; connect-src {connects}"
    policy += f"; style-src {_hash(style)}; script-src {_hash(script)}"
    data = json.encode(report).decode().replace("<", "\\u003c")  # so that no text can end its element
    return Template(_read("page.html")).substitute(policy=policy, style=style, script=script, data=data)


@cache
def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
