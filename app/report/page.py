"""A report's data, script and style as one file."""

import base64
import hashlib
import json
from importlib.resources import files
from typing import Any

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>lesioncap report</title>
<link rel="icon" href="data:,">
<style>{style}</style>
<main id="report"><noscript>This report needs JavaScript. results.csv beside it holds every frame.</noscript></main>
<script type="application/json" id="report-data">{data}</script>
<script>{script}</script>
</html>
"""
_START = 'lesioncap.render(document.getElementById("report"), JSON.parse(document.getElementById("report-data").text));'


def asset(name: str) -> str:
    """`report.js` or `report.css`."""
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def report_html(data: dict[str, Any]) -> str:
    """The page's own policy lets it load nothing, and run nothing but this script."""
    style, script = asset("report.css"), asset("report.js") + _START
    policy = f"default-src 'none'; img-src data:; style-src {_digest(style)}; script-src {_digest(script)}"
    embedded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")  # so that no name ends the element
    return _PAGE.format(policy=policy, style=style, script=script, data=embedded)


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
