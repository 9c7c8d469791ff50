"""Tells a decoder's complaint about a damaged file from any other exception."""

from traceback import walk_tb

from PIL.Image import DecompressionBombError

from ..errors import LesioncapError


def is_own_bug(error: Exception) -> bool:
    """Returns whether `error` is a programming error that was raised in lesioncap's code, and not in a library's.

    Pillow and pydicom raise `TypeError` and `AttributeError` on damaged files, so the type alone does not tell.
    """
    if not isinstance(error, TypeError | AttributeError | NameError):
        return False
    *_, (innermost, _) = walk_tb(error.__traceback__)
    return str(innermost.f_globals.get("__name__")).startswith("lesioncap.")


def is_damage(error: Exception) -> bool:
    """Returns whether `error` speaks of the file's bytes, and not of a limit, the system or a bug of ours.

    Decoders raise exceptions of every type, so it is the others that are listed.
    """
    of_the_system = isinstance(error, MemoryError) or (isinstance(error, OSError) and bool(error.errno))
    return not (of_the_system or isinstance(error, LesioncapError | DecompressionBombError) or is_own_bug(error))
