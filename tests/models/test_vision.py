import re
from functools import reduce

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lesioncap.benchmarks.gpu.graph_parity import heat_maps
from lesioncap.engine.bundle.preprocessing import Preprocessing
from lesioncap.models.colitis.encoder import Encoder, field_share
from lesioncap.models.colitis.graph import GraphStage
from lesioncap.models.config import BackboneConfig, GraphConfig, LuxConfig
from lesioncap.models.layers import lowrank
from lesioncap.models.layers.resnet import Backbone, Cbam
from lesioncap.models.pretrained import fetch, load_resnet
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from torch import nn


def small_encoder(size, stride, ordinal=False):
    backbone = BackboneConfig(None, stem=8, widths=(16, 16, 32, 32), depths=(1, 1, 1, 1), last_stride=stride)
    config = LuxConfig(preprocessing=Preprocessing(size), backbone=backbone, ordinal_head=ordinal, peak_pooling=ordinal)
    return Encoder(config).eval()


@pytest.mark.parametrize(("size", "stride", "ordinal"), [(512, 2, False), (256, 1, True)])
def test_closed_form_grad_cam_equals_autograd(size, stride, ordinal):
    encoder, image = small_encoder(size, stride, ordinal), torch.randint(0, 256, (1, size, size, 3), dtype=torch.uint8)
    field = torch.ones(1, 256)
    encoder.centre.copy_(encoder.features(image).mean((0, 1)).detach())
    maps = encoder.features(image).detach().requires_grad_()
    logits = encoder.head(maps, field_share(field), encoder.peaks(maps) if ordinal else None)[0]
    for grade in range(4):
        (gradient,) = torch.autograd.grad(logits[0, grade], maps, retain_graph=True)
        wanted = (gradient.mean(1, keepdim=True) * maps).sum(2).relu()
        encoding = encoder(image, field, torch.tensor([grade]))
        torch.testing.assert_close(encoding.heat, wanted / wanted.max(), atol=1e-4, rtol=0)
    assert encoding.visual.shape == (1, 256, 768)
    torch.testing.assert_close(encoding.grade_logits, logits)


def test_the_backbone_starts_as_the_pretrained_resnet(resnet_18):
    from transformers import ResNetModel

    ours, image = Backbone(resnet_18).eval(), torch.randn(1, 3, 96, 96)
    load_resnet(ours, resnet_18)
    wanted = ResNetModel.from_pretrained(resnet_18.pretrained).eval()(image, output_hidden_states=True).hidden_states
    torch.testing.assert_close(ours(image), list(wanted[2:]), atol=1e-4, rtol=1e-4)


def test_a_timm_resnet_loads_as_the_same_weights_do_from_transformers(resnet_18, tmp_path):
    """The names are those of torchvision's `resnet18().state_dict()`."""
    theirs, renamed = load_file(fetch(resnet_18, "model.safetensors")), {}
    rules = {
        r"resnet.embedder.embedder.convolution": "conv1",
        r"resnet.embedder.embedder.normalization": "bn1",
        r"resnet.encoder.stages.(\d).layers": lambda m: f"layer{int(m[1]) + 1}",
        r"layer\.(\d).convolution": lambda m: f"conv{int(m[1]) + 1}",
        r"layer\.(\d).normalization": lambda m: f"bn{int(m[1]) + 1}",
        r"shortcut.convolution": "downsample.0",
        r"shortcut.normalization": "downsample.1",
    }
    for name, tensor in theirs.items():
        renamed[reduce(lambda text, rule: re.sub(*rule, text), rules.items(), name)] = tensor
    assert {"layer2.0.downsample.1.running_var", "layer4.1.conv2.weight"} < renamed.keys()
    save_file(renamed, tmp_path / "model.safetensors")
    first, second = Backbone(resnet_18, ()), Backbone(resnet_18, ())
    load_resnet(first, resnet_18)
    load_resnet(second, replace(resnet_18, pretrained=str(tmp_path)))
    torch.testing.assert_close(first.state_dict(), second.state_dict())


def test_cbam_is_equation_1():
    cbam, x = Cbam(32, 16), torch.randn(2, 32, 5, 7)
    for parameter in cbam.parameters():
        nn.init.normal_(parameter, std=0.3)
    mlp = nn.Sequential(cbam.squeeze, nn.ReLU(), cbam.excite)
    refined = x * 2 * (mlp(x.mean((2, 3))) + mlp(x.amax((2, 3)))).sigmoid()[..., None, None]
    gate = cbam.spatial(torch.stack([refined.mean(1), refined.amax(1)], 1)).sigmoid()
    torch.testing.assert_close(cbam(x), refined * 2 * gate)


def test_merged_adapters_equal_unmerged():
    network, x = nn.Sequential(nn.Conv2d(3, 6, 3, 2, 1), nn.Linear(4, 5)), torch.randn(2, 3, 8, 8)
    before = network(x)
    lowrank.adapt(network, 2, lambda name: True)
    torch.testing.assert_close(network(x), before)
    for layer in network:
        nn.init.normal_(layer.up.weight)
    wanted = network(x)
    lowrank.merge(network)
    torch.testing.assert_close(network(x), wanted)
    assert isinstance(network[0], nn.Conv2d)


def check_regions(heat):
    """Against OpenCV's connected components."""
    graph = GraphStage(GraphConfig(hidden=4), 16, 4).eval()(torch.randn(1, 256, 4), torch.from_numpy(heat)[None])
    count, labels, _, centres = cv2.connectedComponentsWithStats(
        (heat.reshape(16, 16) > 0.5).astype(np.uint8), connectivity=8
    )
    masses = np.bincount(labels.ravel(), heat)
    for rank, label in enumerate(sorted(range(1, count), key=lambda label: -masses[label])[:8]):
        assert np.array_equal(graph.owner[0] == rank, labels.ravel() == label)
        assert graph.mass[0, rank].item() == pytest.approx(masses[label], rel=1e-5)
        column, row = (3 * (centres[label] + 0.5) / 16 + 1e-9).astype(int)
        assert graph.zone[0, rank] == 3 * row + column
    assert (graph.mass > 0).sum() == graph.owner.max() + 1 == min(count - 1, 8)
    assert graph.nodes.isfinite().all()


@pytest.mark.parametrize("name", [name for name in heat_maps(16, 0) if name != "equal masses"])
def test_regions_of_awkward_maps(name):
    check_regions(heat_maps(16)[name])


@given(st.integers(0, 9999), st.floats(0.7, 5))
def test_regions_of_random_maps(seed, power):
    check_regions((np.random.default_rng(seed).random(256) ** power).astype(np.float32))


@given(st.integers(0, 9999))
def test_each_kinds_map_has_its_own_run_of_nodes(seed):
    maps, visual = (
        torch.from_numpy(np.random.default_rng(seed).random((2, 1, 64), np.float32) ** 3),
        torch.randn(1, 64, 4),
    )
    both = GraphStage(GraphConfig(hidden=4), 8, 4, maps=2)(visual, torch.cat(list(maps), 1))
    first, second = (GraphStage(GraphConfig(nodes=4, hidden=4), 8, 4)(visual, heat) for heat in maps)
    torch.testing.assert_close(both.mass, torch.cat([first.mass, second.mass], 1))
    assert torch.equal(both.owner, torch.cat([first.owner, torch.where(second.owner < 0, -1, second.owner + 4)], 1))


def test_edges_by_hand():
    stage = GraphStage(GraphConfig(), 16, 2)
    x, centroids = (
        torch.tensor([[[1.0, 0], [1, 1], [-1, 0], [5, 5]]]),
        torch.tensor([[[0, 0], [0.25, 0], [1, 1], [0, 0]]]),
    )
    near = 0.5 * np.exp(-1) + 0.5 * 0.5**0.5  # the third node's weights are negative, and the fourth is padding
    wanted = np.array([[1, near, 0, 0], [near, 1, 0, 0], [0, 0, 1 + near, 0], [0, 0, 0, 0]]) / (1 + near)
    np.testing.assert_allclose(stage.adjacency(x, centroids, torch.tensor([[1.0, 1, 1, 0]]))[0], wanted, atol=1e-6)
