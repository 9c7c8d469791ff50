"""Atomic writes, digests and the user's cache."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("LESIONCAP_CACHE") or platformdirs.user_cache_dir("lesioncap"))


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yields a path at which to make a file or folder. It becomes `target` only if the block ends well."""
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".partial-", dir=target.parent))
    try:
        yield scratch / "new"
        if target.is_dir() and (scratch / "new").is_dir():  # a rename cannot replace a full folder
            target.rename(scratch / "old")
        (scratch / "new").replace(target)
    finally:
        if (scratch / "old").exists() and not target.exists():
            (scratch / "old").rename(target)
        shutil.rmtree(scratch, ignore_errors=True)
