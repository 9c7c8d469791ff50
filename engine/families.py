"""A bundle to its family's pipeline."""

from .backend import Backend
from .bundle import GATE, Bundle
from .drafts import table_of
from .dual import DualPipeline
from .gate import Gate
from .lux import LuxPipeline
from .pipeline import Pipeline
from .plaquecap import PlaquePipeline

PIPELINES: dict[str, type[Pipeline]] = {"lux": LuxPipeline, "dual": DualPipeline, "plaquecap": PlaquePipeline}


def open_pipeline(bundle: Bundle, backend: Backend, gated: bool = False) -> Pipeline:
    gate = Gate.read(bundle.path(GATE)) if gated and GATE in bundle.manifest.files else None
    table = table_of(bundle.phrases() or ())
    return PIPELINES[bundle.manifest.family](bundle.manifest, bundle.tokenizer(), backend, gate, table)
