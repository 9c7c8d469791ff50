"""The decode kernels' own source, run on the CPU and on any GPU, against PyTorch."""

import copy
import re
from dataclasses import replace
from functools import cache

import msgspec
import numpy as np
import pytest
import torch
from decoders import CONFIGS, EmulatedStep, dequantized, random_bundle
from emulator import needs_compiler
from lesioncap.engine import ModelError
from lesioncap.engine.backends.selection import has_gpu
from lesioncap.engine.bundle import golden
from lesioncap.engine.bundle.manifest import Bundle
from lesioncap.engine.decoding.search import DecodingParams
from lesioncap.engine.decoding.speculative import table_from
from lesioncap.engine.families.registry import open_pipeline
from lesioncap.kernels.decode import DecodeKernels
from lesioncap.models.backend import TorchBackend
from lesioncap.models.config import DecoderConfig
from lesioncap.training.synthetic import synthetic_frame

LIMIT = 35
LUX_BASE = DecodeKernels(768, 12, 12, 12, 3072, 32128, 96, 1536, 1, 1e-6, 0.125, keys=265, graph_keys=9, regions=8)
SHAPES = {
    "lux-base": LUX_BASE,
    "dual-base": replace(LUX_BASE, keys=304, graph_keys=0),
    "t5-large": replace(LUX_BASE, width=1024, heads=16, key_heads=16, feed_forward=4096),
    "smollm2": DecodeKernels(576, 9, 3, 30, 1536, 49152, 64, 1048, 198, 1e-5, 0.125, llama=True, soft_tokens=24),
}


needs_gpu = pytest.mark.skipif(not (has_gpu() and torch.cuda.is_available()), reason="needs a GPU and PyTorch for it")


@pytest.fixture(
    scope="module", params=[pytest.param("cpu", marks=needs_compiler), pytest.param("gpu", marks=needs_gpu)]
)
def device(request):
    return request.param


@pytest.fixture(scope="module", params=CONFIGS)
def built(request, device, tmp_path_factory):
    return *random_bundle(CONFIGS[request.param], tmp_path_factory.mktemp(request.param) / "bundle"), device


@cache
def on_gpu(model, folder, int8):
    from lesioncap.models.cuda_backend import TorchCudaBackend

    bundle = Bundle.open(folder)
    pipeline = open_pipeline(bundle, TorchCudaBackend(copy.deepcopy(model), bundle))
    pipeline.use_step("fused-int8" if int8 else "fused-fp16")
    return pipeline


def views(pipeline, count):
    return [pipeline.probe(synthetic_frame(pipeline.manifest.family, n, 3).pixels) for n in range(count)]


def pipelines(built, int8=False):
    """The kernels, and PyTorch with the same weights."""
    model, bundle, device = built
    twin = copy.deepcopy(model)
    if device == "gpu":
        ours = on_gpu(model, bundle.folder, int8)
    else:
        ours = open_pipeline(bundle, EmulatedStep(model, bundle, int8))
    for name, module in twin.named_modules():
        if int8 and re.search(r"decoder\.(layers\.\d+\.(qkv|query|\w+_out|feed_in)|output)$", name):
            module.weight.copy_(dequantized(module.weight))
    return ours, open_pipeline(bundle, TorchBackend(twin))


def step_both(ours, theirs, name, rows, length, slot, change=None):
    """One step on PyTorch's memory and full caches, with other tokens in each row. Returns both sides' outputs."""
    theirs.infer(views(theirs, len(rows)), DecodingParams(LIMIT, LIMIT), check_suitability=False)
    spaces, rng = [pipeline.decoder(name).space for pipeline in (theirs, ours)], np.random.default_rng(0)
    stage = spaces[0].stages[f"{name}step"]
    inputs = {tensor: spaces[0].read(tensor, rows, length) for tensor in stage.inputs}
    inputs |= {"tokens": rng.integers(2, 258, (len(rows), length)), "slot": [max(slot - row, 0) for row in rows]}
    inputs |= change(inputs) if change else {}
    outputs = []
    for space in spaces:
        space.capture((f"{name}step",), length, most_rows=len(rows))
        for tensor, values in inputs.items():
            space.write(tensor, rows, values, length)
        space.run((f"{name}step",), rows, length)
        outputs.append({x: space.read(x.removeprefix("next_"), rows, length).astype(float) for x in stage.outputs})
    return outputs


def assert_close(theirs, ours, tolerance):
    for name, wanted in theirs.items():
        if name == "attribution":
            assert (ours[name] == wanted).mean() >= 0.9
        else:
            assert np.abs(ours[name] - wanted).max() <= tolerance * np.abs(wanted).max(), name


@pytest.mark.parametrize("int8", [False, True], ids=["fp16", "int8"])
@pytest.mark.parametrize(("rows", "length"), [(1, 1), (4, 1), (1, 16), (2, 16), (4, 7)])
def test_a_step_gives_pytorchs_logits_regions_and_caches(built, int8, rows, length):
    ours, theirs = pipelines(built, int8)
    slots = ours.manifest.decoding.slots(1)
    for name in ours.manifest.decoders:
        for slot in (0, slots - length):  # an empty cache, and one that this step fills
            # The twin's output layer is its embedding, which stays fp16.
            assert_close(*step_both(ours, theirs, name, range(rows), length, slot), 0.02 if int8 else 0.005)


def test_a_frame_with_no_lesion(built):
    def no_regions(inputs):
        if "node_bias" not in inputs:
            return {}
        bias = inputs["node_bias"].copy()
        bias[..., :-1] = -1e9  # the last key is no region's
        return {"node_bias": bias}

    assert_close(*step_both(*pipelines(built), "", range(2), 1, 30, no_regions), 0.005)


@pytest.mark.parametrize("int8", [False, True], ids=["fp16", "int8"])
def test_greedy_tokens_are_pytorchs_but_for_near_ties(built, int8):
    ours, theirs = pipelines(built, int8)
    params, same = DecodingParams(LIMIT, LIMIT), []
    for output in ours.infer(views(ours, 3), params, check_suitability=False):
        for sequence in output.sequences:
            assert len(sequence.tokens) == LIMIT and sequence.tokens[: len(sequence.prefix)] == list(sequence.prefix)
            given = sequence.inputs.items()
            sequence.inputs = {name: x if isinstance(x, np.ndarray) else ours.backend.read(x) for name, x in given}
            scores = np.stack(list(theirs.decoder(sequence.decoder).score(sequence, sequence.tokens)))
            scores[:, ours.manifest.decoding.end] = -np.inf
            shortfall = (scores.max(1) - scores[np.arange(LIMIT), sequence.tokens])[len(sequence.prefix) :]
            assert shortfall.max() < 0.05
            same += (shortfall == 0).tolist()
    assert np.mean(same) > 0.95


def test_batching_and_drafts_change_no_token_or_region(built):
    ours = pipelines(built)[0]

    def decoded(count, drafts):
        outputs = ours.infer(views(ours, count), DecodingParams(LIMIT, 20, drafts=drafts), check_suitability=False)
        return [output.sequences[0] for output in outputs]

    (alone,), batched = decoded(1, False), decoded(3, False)
    ours.table = table_from(alone.tokens) | {tuple(alone.tokens[16:20]): 5}  # right but after one context
    drafted = decoded(3, True)
    assert len(set(alone.tokens)) > 2 and 0 < drafted[0].drafter.accepted < drafted[0].drafter.drafted
    assert (alone.tokens, alone.regions) == (batched[0].tokens, batched[0].regions)
    assert [(s.tokens, s.regions) for s in drafted] == [(s.tokens, s.regions) for s in batched]


def test_the_golden_check_passes_with_its_beams(built):
    assert golden.verify(built[1], pipelines(built)[0]) == 2


def test_a_non_finite_value_raises_and_does_not_linger(built):
    ours = pipelines(built)[0]
    (sequence, *_) = ours.infer(views(ours, 1), DecodingParams(8), check_suitability=False)[0].sequences
    decoder = ours.decoder()
    decoder.admit(replace(sequence, tokens=[], regions=[], done=False))
    decoder.space.write("cache_v0" if decoder.soft else "memory_v0", range(1), np.nan)
    with pytest.raises(ModelError, match="not finite"):
        decoder.advance()
    decoder.reset()
    assert (
        ours.infer(views(ours, 1), DecodingParams(8), check_suitability=False)[0].sequences[0].tokens == sequence.tokens
    )


@pytest.mark.parametrize("int8", [False, True], ids=["fp16", "int8"])
def test_the_counted_bytes_are_those_that_the_launches_read(tmp_path, int8):
    config = msgspec.structs.replace(CONFIGS["lux-wide"], decoder=DecoderConfig(None, None, 264, 160, 5, 2, 288, 35))
    model, bundle = random_bundle(config, tmp_path / "bundle")
    kernels, weights = EmulatedStep(model, bundle, int8).fused["step"]
    matrices = sum(x.nbytes for name, x in weights.items() if x.ndim > 2)
    stage = bundle.manifest.stages["step"]
    memory = sum(2 * np.prod(spec.shape[1:]) for name, spec in stage.inputs.items() if name.startswith("memory_"))
    assert kernels.step_bytes() == matrices + memory


def test_launches_of_a_step():
    assert len(LUX_BASE.launches(8, 16, 96, greedy=True)) == 8 * 12 + 3 <= 100
    assert len(SHAPES["smollm2"].launches(1, 1, 88, greedy=True)) == 5 * 30 + 3


@pytest.mark.parametrize("capability", [75, 80, 89, 90])
@pytest.mark.parametrize("int8", [False, True], ids=["fp16", "int8"])
@pytest.mark.parametrize("shape", SHAPES)
def test_kernels_compile_without_spills(shape, int8, capability):
    from lesioncap.kernels.compile import compile_cubin

    kernels = replace(SHAPES[shape], int8=int8)
    cubin, report = compile_cubin(kernels.program(), capability)
    assert kernels.supported and cubin.startswith(b"\x7fELF")
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report)) == {"0"}
    assert report.count(f"for 'sm_{capability}'") == len({step.kernel for step in kernels.launches(1, 1, 96, True)})


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield
