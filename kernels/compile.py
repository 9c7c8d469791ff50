"""CUDA C++ to a cubin with NVRTC, which needs neither a toolkit nor a GPU."""

import io
from collections.abc import Sequence
from pathlib import Path

from cuda.core import Program, ProgramOptions


def compile_cubin(source: Path, macros: Sequence[str], capability: int) -> tuple[bytes, str]:
    """The cubin for a compute capability such as 75, and the assembler's report of registers and spills."""
    definitions = [(name, value) for name, _, value in (macro.partition("=") for macro in macros)]
    options = ProgramOptions(
        name=source.name,
        arch=f"sm_{capability}",
        std="c++17",
        define_macro=definitions,
        ptxas_options=["-v"],
        no_cache=True,  # a cached result comes with no report
    )
    report = io.StringIO()
    cubin = Program(source.read_text(encoding="utf-8"), "c++", options).compile("cubin", logs=report)
    return bytes(cubin.code), report.getvalue()
