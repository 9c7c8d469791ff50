"""What tells one machine from another, where that can change a result."""

import ctypes
import hashlib
import platform
import sys

from numpy._core._multiarray_umath import __cpu_features__


def processor() -> str:
    """The instruction sets, which choose the kernels."""
    return " ".join([platform.machine(), *sorted(name for name, has in __cpu_features__.items() if has)])


def has_vnni() -> bool:
    return bool(__cpu_features__.get("AVX512VNNI"))


def return_memory() -> None:
    """glibc keeps freed memory for reuse unless it is asked for it back."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def fingerprint(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]
