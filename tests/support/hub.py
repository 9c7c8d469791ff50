"""For tests on real pretrained weights."""

import pytest
from lesioncap.engine import ModelError
from lesioncap.models.pretrained import fetch


def from_hub(config):
    try:
        fetch(config, "model.safetensors")
    except ModelError:
        pytest.skip(f"needs {config.pretrained} from the Hugging Face hub")
    return config
