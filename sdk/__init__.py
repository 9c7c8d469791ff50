"""What the command line makes of results, for a host program: overlays, a study's summary, and its DICOM objects."""

from .overlays import draw_outlines, overlay
from .study import Study

__all__ = ["Study", "draw_outlines", "overlay"]
