"""How a bundle wants its frames prepared."""

from ..settings import Positive, Settings, Size


class Preprocessing(Settings, frozen=True):
    """Every family has `size` and `grid`. Most others are steps of LUX's appendix A, after a crop to the field."""

    size: Size = 512  # side of the network's input
    grid: Size = 16  # side of its feature map
    detail: Size | None = None  # shrink to this first, to show no finer detail than the training frames had
    find_field: bool = True
    exposure: Positive | None = None  # scale the pixels so that the field has this mean red, of 255
    histogram: list[list[float]] | None = None  # cumulative L, a and b histograms to match
    clahe: Positive | None = None  # clip limit
    gamma: Positive = 1.0
    close_up: Positive | None = None  # for IVUS: segment again, out to this many times the vessel's reach
