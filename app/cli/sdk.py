"""The `sdk` command: the C library for this Python environment, with its header, a CMake package and examples."""

import os
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
from argparse import Namespace
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from ...engine import InputError, LesioncapError
from ...engine.files import atomic
from ..reporting.text import tell

_HEADER, _LIBRARY = Path("include/lesioncap.h"), Path("lib/liblesioncap.so")
_FLAGS = ("-std=gnu++17", "-O2", "-fPIC", "-shared", "-fvisibility=hidden", "-pthread")


def sdk(args: Namespace) -> int:
    build_sdk(args.out, args.overwrite)
    example = shlex.quote(str(args.out / "example"))
    tell(f"Wrote {args.out / _LIBRARY}. Next: cmake -S {example} -B build && cmake --build build")
    return 0


def build_sdk(out: Path, overwrite: bool = False) -> None:
    """Writes the SDK's files to `out`. Overwriting replaces those, and leaves any others there."""
    if sys.platform != "linux":
        raise LesioncapError("The C library is built on Linux only.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())) and not (overwrite and (out / _HEADER).exists()):
        raise InputError(f"{out} is not empty; choose another --out, or add --overwrite to replace an earlier SDK.")
    sources = Path(str(files("lesioncap.sdk.native")))
    copies = {_HEADER: sources / _HEADER.name}
    copies |= {Path("lib/cmake/lesioncap", path.name): path for path in sources.glob("*.cmake")}
    copies |= {Path("example", path.name): path for path in (sources / "example").iterdir() if path.is_file()}
    with tempfile.TemporaryDirectory(prefix="lesioncap-") as scratch:
        copies[_LIBRARY] = _compile(sources, Path(scratch))
        for name, source in copies.items():
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            with atomic(out / name) as path:  # a running program keeps the library that it has loaded
                shutil.copy(source, path)


def _compile(sources: Path, scratch: Path) -> Path:
    compiler, headers = shlex.split(os.environ.get("CXX", "c++")), Path(sysconfig.get_path("include"))
    if not shutil.which(compiler[0]):
        raise LesioncapError(
            f"Building the library needs a C++ compiler, and there is no `{compiler[0]}`; install g++."
        )
    libpython = _libpython()
    if not (headers / "Python.h").exists():
        raise LesioncapError(f"Building the library needs {headers / 'Python.h'}; on Debian, install python3-dev.")
    settings = {
        "PYTHON": _c_string(sys.executable),
        "RELEASE": _c_string(version("lesioncap")),
        "USER_SITE": int(bool(site.ENABLE_USER_SITE)),
    }
    (scratch / "build_config.h").write_text("".join(f"#define LESIONCAP_{k} {v}\n" for k, v in settings.items()))
    library = scratch / _LIBRARY.name
    # Python cannot be unloaded, so neither is this.
    linking = ["-soname", library.name, "-z", "nodelete", "-rpath", f"$ORIGIN/../python/lib:{libpython.parent}"]
    command = [*compiler, *_FLAGS, f"-I{headers}", f"-I{scratch}", *map(str, sorted(sources.glob("*.cpp")))]
    command += [str(libpython), "-ldl", *(word for option in linking for word in ("-Xlinker", option))]
    done = subprocess.run([*command, "-o", library], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise LesioncapError(f"The library could not be compiled:\n{done.stderr.strip()}")
    return library


def _libpython() -> Path:
    folder, name = Path(sysconfig.get_config_var("LIBDIR")), f"libpython{sysconfig.get_config_var('LDVERSION')}.so"
    if not (found := sorted(folder.glob(f"{name}*"))):
        raise LesioncapError(
            f"The library needs a shared {name}, and {folder} has none; on Debian install python3-dev, "
            "or build Python with --enable-shared."
        )
    return found[0]


def _c_string(text: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(text)) + '"'
