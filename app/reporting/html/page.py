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
<title>{title}</title>
<link rel="icon" href="data:,">
<style>{style}</style>
{body}
<script>{script}</script>
</html>
"""
_REPORT = """\
<main id="report"><noscript>This report needs JavaScript. results.csv beside it holds every frame.</noscript></main>
<script type="application/json" id="report-data">{data}</script>"""
_START = '$("report").replaceChildren(report(JSON.parse($("report-data").text), true));'
_VIEWER = f"{__package__}.viewer"
_SCRIPTS = ("dom.js", "card.js", "dialog.js", "plot.js", "list.js", "report.js")
_STYLES = ("theme.css", "card.css", "report.css", "print.css")


def asset(name: str, package: str) -> str:
    """Returns the text of a script, style sheet or template that lies in a package."""
    return files(package).joinpath(name).read_text(encoding="utf-8")


def document(title: str, body: str, script: str, style: str = "", connect: str = "'none'") -> str:
    """Returns a page with the viewer's script and style and its own. Its policy lets it load and run nothing else."""
    style = "".join(asset(name, _VIEWER) for name in _STYLES) + style
    script = '"use strict";\n' + "".join(asset(name, _VIEWER) for name in _SCRIPTS) + script
    policy = f"default-src 'none'; img-src data:; style-src {_digest(style)}; script-src {_digest(script)}"
    return _PAGE.format(title=title, policy=f"{policy}; connect-src {connect}", style=style, script=script, body=body)


def report_html(data: dict[str, Any]) -> str:
    """Returns a self-contained HTML report, given `report_data`'s result."""
    embedded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")  # so that no name ends the element
    return document("lesioncap report", _REPORT.format(data=embedded), _START)


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
