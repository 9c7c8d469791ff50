"""Which of a frame's scales its ultrasound picture is measured by."""

from collections.abc import Sequence

from ...io.pixels import Box
from ...io.records import Scale

# Across the picture. Coronary catheters show 8 to 16 mm, and the deepest peripheral ones 60.
MIN_PICTURE_MM, MAX_PICTURE_MM = 3, 70


def picture_scale(scales: Sequence[Scale], picture: Box) -> tuple[Scale | None, str | None]:
    """Returns the scale of the picture in that box, if any, and otherwise why the frame's is not used."""
    left, top, right, bottom = picture
    x, y = (left + right) / 2, (top + bottom) / 2
    held = [s for s in scales if not s.box or (s.box[0] <= x < s.box[2] and s.box[1] <= y < s.box[3])]
    if not held:
        return None, "No calibrated region holds the picture, so areas are in pixels." if scales else None
    scale = held[0]
    if any(other.mm_per_pixel != scale.mm_per_pixel for other in held):
        return None, "The calibrated regions that hold the picture disagree, so areas are in pixels."
    for pixels, mm_per_pixel in zip((right - left, bottom - top), scale.mm_per_pixel, strict=True):
        if not MIN_PICTURE_MM <= pixels * mm_per_pixel <= MAX_PICTURE_MM:
            return None, (
                f"The scale of {mm_per_pixel:.4g} mm a pixel ({scale.source}) is not used: it would make the picture "
                f"{pixels * mm_per_pixel:.3g} mm across, which no catheter shows, so areas are in pixels."
            )
    return scale, None
