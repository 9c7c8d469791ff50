"""The page at `/`: a form, and the report's own viewer."""

from html import escape

from ....engine import Captioner
from ....engine.result import NOTICE
from ...families.registry import REPORTERS
from ...reporting.html import asset, document
from ..admission import Limits
from .study import MAX_FILES


def page_html(captioner: Captioner, limits: Limits, has_token: bool) -> str:
    """Returns the page. It offers only the fields that this server and its model take."""
    manifest = captioner.bundle.manifest
    body = asset("page.html", __package__).format(
        model=escape(manifest.name),
        subject=escape(REPORTERS[manifest.family].subject),
        notice=NOTICE,
        options=escape(" ".join(captioner.pipeline.options)),
        max_bytes=limits.bytes,
        max_files=MAX_FILES,
        token="" if has_token else "hidden",
    )
    script = "".join(asset(name, __package__) for name in ("upload.js", "page.js"))
    return document("lesioncap", body, script, asset("page.css", __package__), connect="'self'")
