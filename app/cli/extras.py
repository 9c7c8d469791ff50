"""Commands that need more than the base install say which extra adds it."""

from importlib.util import find_spec

from ...engine.errors import LesioncapError

_CALIBRATE = ("onnx", "onnx_ir")
_EVALUATE = ("nltk", "pycocoevalcap")
_EXPORT = (*_CALIBRATE, "torch", "onnxscript", "huggingface_hub", "psutil")
MODULES = {
    "bench": (*_EXPORT, "ctranslate2", "matplotlib", "transformers"),
    "calibrate": _CALIBRATE,
    "cluster": ("cryptography", "distributed"),
    "evaluate": _EVALUATE,
    "export": _EXPORT,
    "serve": ("fastapi", "uvicorn", "httptools", "python_multipart", "prometheus_client"),
    "train": (*_EXPORT, *_EVALUATE, "tomli_w", "transformers"),
}


def installed(extra: str) -> bool:
    return all(find_spec(module) for module in MODULES[extra])


def require(extra: str, purpose: str) -> None:
    """Raises an error that names the extra to install, unless it is installed. `purpose` opens the sentence."""
    if not installed(extra):
        raise LesioncapError(f'{purpose} needs the `{extra}` extra: in the checkout, run pip install ".[{extra}]".')
