"""What tells one machine from another, where that can change a result."""

import ctypes
import hashlib
import math
import os
import platform
import sys
from contextlib import suppress
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__

_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def processor() -> str:
    """The instruction sets, which choose the kernels."""
    return " ".join([platform.machine(), *sorted(name for name, has in __cpu_features__.items() if has)])


def usable_cores() -> int:
    """The cores that this process may run on, or fewer under a CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, cpu_quota() or cores)


def cpu_quota() -> int | None:
    """The tightest quota of this process's cgroup and those above it, in whole cores, as a container has."""
    quotas = []
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # version 1, or 2
            for folder in (own := Path(group.lstrip("/")), *own.parents):
                with suppress(OSError, ValueError):  # `max` is no number
                    text = " ".join((_CGROUPS / controllers / folder / name).read_text() for name in names)
                    quota, period = map(int, text.split())
                    quotas += [quota / period] if quota > 0 else []
    return max(math.floor(min(quotas)), 1) if quotas else None


def keep_for_ever(value: object) -> None:
    """Stops an object from being freed, even as Python exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def return_memory() -> None:
    """glibc keeps freed memory for reuse unless it is asked for it back."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def fingerprint(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]
