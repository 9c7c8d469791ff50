"""What an IVUS frame's areas rest on, in words."""

from ....engine import Result


def basis(result: Result) -> list[str]:
    """Returns a sentence on a supplied mask, and one on the scale or on why it was not used."""
    found = ["The contours are from the supplied mask."] if result.mask_supplied else []
    if result.scale_problem:
        found.append(result.scale_problem)
    elif result.mm_per_pixel and result.scale_source:
        sides = " by ".join(dict.fromkeys(f"{side:.4g}" for side in result.mm_per_pixel))
        origin = "as supplied" if result.scale_source == "supplied" else f"from {result.scale_source}"
        found.append(f"The scale is {sides} mm a pixel, {origin}.")
    return found
