"""Weights that were trained elsewhere, under our names: from the hub, a folder or a file, with any adapter merged."""

from .language import load_language
from .qformer import load_qformer
from .resnet import adapt_resnet, load_resnet
from .sam import load_sam
from .segformer import load_segformer
from .source import Source, fetch
from .t5 import adapt_t5, load_t5_encoder, t5_sources
from .tokenizer import load_tokenizer

__all__ = [
    "Source",
    "adapt_resnet",
    "adapt_t5",
    "fetch",
    "load_language",
    "load_qformer",
    "load_resnet",
    "load_sam",
    "load_segformer",
    "load_t5_encoder",
    "load_tokenizer",
    "t5_sources",
]
