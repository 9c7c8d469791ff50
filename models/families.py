"""A configuration to its family's network."""

from tokenizers import Tokenizer

from .config import Config, DualConfig, LuxConfig, PlaqueConfig
from .dual import DualBranch
from .lux import Lux
from .network import Network
from .plaquecap import PlaqueCap

_NETWORKS = {LuxConfig: Lux, DualConfig: DualBranch, PlaqueConfig: PlaqueCap}


def build_network(config: Config, tokenizer: Tokenizer) -> Network:
    return _NETWORKS[type(config)](config, tokenizer)
