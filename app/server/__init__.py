"""The HTTP server. A request passes `access` and `admission`, is routed by `api`, and is worked on in `answer`."""

from .access import Access
from .admission import Limits
from .api import application

__all__ = ["Access", "Limits", "application"]
