"""A result as the lines that the terminal shows."""

from ...engine import Result
from .reporter import Reporter
from .text import clock, printable

_REGIONS = 3  # the most that are named


def as_text(result: Result, reporter: Reporter, name: str | None = None) -> str:
    """Returns the frame's name, its caption or why it has none, and a line of details. `name` replaces its source."""
    when = "" if result.time_s is None else f", {clock(result.time_s)}"
    lines = [(name or result.source or "") + (f" [frame {result.frame}{when}]" if result.frame or when else "")]
    if result.status == "ok":
        details = [*reporter.details(result), *reporter.phrases(result), _regions(result)]
        details.append(f"{result.timing_ms.get('total', 0):.0f} ms")
        lines += [f"  {result.caption}", "  " + " | ".join(details)]
    else:
        lines.append(f"  {result.status}: {result.reason}")
    return "\n".join(map(printable, lines))


def _regions(result: Result) -> str:
    named = ", ".join(f"{region.kind} {region.position} {region.weight:.0%}" for region in result.regions[:_REGIONS])
    more = len(result.regions) - _REGIONS
    return f"regions: {named or 'none'}" + (f" and {more} more" if more > 0 else "")
