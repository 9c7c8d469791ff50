"""What a header says of size and time."""

from itertools import accumulate

from pydicom import Dataset

from ..records import Pullback, Scale, checked_aspect
from .attributes import functional_group, number, numbers, sequence

_TWO_D, _CENTIMETRES = 1, 3  # PS3.3 C.8.5.5.1
_TISSUE, _COLOUR_FLOW = 1, 2
_PULLBACK_RATES = (0.05, 50)  # mm/s: motors run at 0.5 to 10


def scales(header: Dataset, frame: int) -> tuple[Scale, ...]:
    """Returns the pixel size in each calibrated 2D ultrasound region, or else that frame's pixel spacing."""
    regions = sequence(header, "SequenceOfUltrasoundRegions")
    for content in (_TISSUE, _COLOUR_FLOW):
        found = [_region_scale(region, header) for region in regions if number(region, "RegionDataType") == content]
        if any(found):
            return tuple(filter(None, found))
    for keyword in ("PixelSpacing", "ImagerPixelSpacing"):
        spacing = numbers(functional_group(header, "PixelMeasuresSequence", frame), keyword)
        if len(spacing) == 2 and min(spacing) > 0:
            return (Scale((spacing[1], spacing[0]), source=keyword),)  # DICOM gives the distance between rows first
    return ()


def pixel_aspect(header: Dataset, known: tuple[Scale, ...]) -> float | None:
    """Returns a pixel's width over its height, by the `known` scales or else as it is stated, if it is."""
    sides = known[0].mm_per_pixel if known else numbers(header, "PixelAspectRatio")[::-1]
    return checked_aspect(sides[0] / sides[1]) if len(sides) == 2 and min(sides) > 0 else None


def _region_scale(region: Dataset, header: Dataset) -> Scale | None:
    units = [number(region, f"PhysicalUnits{axis}Direction") for axis in "XY"]
    across, down = (10 * abs(number(region, f"PhysicalDelta{axis}") or 0) for axis in "XY")
    edges = [int(number(region, f"RegionLocation{edge}") or 0) for edge in ("MinX0", "MinY0", "MaxX1", "MaxY1")]
    box = edges[0], edges[1], min(edges[2] + 1, header.Columns), min(edges[3] + 1, header.Rows)
    calibrated = number(region, "RegionSpatialFormat") == _TWO_D and units == [_CENTIMETRES] * 2 and across and down
    if not (calibrated and box[0] < box[2] and box[1] < box[3]):
        return None
    return Scale((across, down), box, "SequenceOfUltrasoundRegions")


def frame_times(header: Dataset, count: int) -> list[float]:
    """Returns each frame's seconds from the first, or an empty list where the header gives no timing."""
    steps, rate = numbers(header, "FrameTimeVector"), number(header, "CineRate")
    if len(steps) != count or min(steps) < 0 or not any(steps):
        steps = [number(header, "FrameTime") or (1000 / rate if rate else 0)] * count
    if count < 2 or max(steps) <= 0:
        return []
    return [round(elapsed / 1000, 6) for elapsed in accumulate(steps[1:], initial=0.0)]


def pullback(header: Dataset, times: list[float]) -> Pullback | None:
    """Returns the motorised pullback that the header describes, if any."""
    rate = abs(number(header, "IVUSPullbackRate") or 0)
    if not (times and _PULLBACK_RATES[0] <= rate <= _PULLBACK_RATES[1]):
        return None
    first, last = (int(number(header, f"IVUSPullback{end}FrameNumber") or 0) for end in ("Start", "Stop"))
    if not 1 <= first < last <= len(times):
        first, last = 1, len(times)
    return Pullback(rate, times[first - 1], times[last - 1])
