"""Recipes for networks of each family that train in seconds."""

_COLITIS = """
labels = ["0-1", "2", "3"]
preprocessing = { size = 64, grid = 4 }
graph = { hidden = 16 }
backbone = { pretrained = "", stem = 8, widths = [16, 32, 32, 32], depths = [1, 1, 1, 1], last_stride = 1 }
"""
_T5 = '{ pretrained = "", vocabulary = 448, width = 32, heads = 2, layers = 1, feed_forward = 64, max_tokens = 64 }'

DUAL = f"""
name = "tiny-dual"
validation = 0
[model]
family = "dual"
{_COLITIS}
decoder = {_T5}
refiner = {_T5}
[augmentation]
noise = 0
[loss]
grade = 0.2
[grade]
epochs = 8
batch = 6
backbone_rate = 3e-3
attention_rate = 3e-3
head_rate = 1e-2
[caption]
epochs = 25
batch = 6
graph_rate = 3e-3
decoder_rate = 2e-2
[refiner]
epochs = 1
simulated = 1600
batch = 8
decoder_rate = 2e-2
"""

PLAQUE = """
name = "tiny-plaquecap"
[model]
family = "plaquecap"
size = 64
sam = { pretrained = "", width = 32, heads = 2, layers = 2, window = 3, global_layers = [1], channels = 32 }
qformer = { queries = 4, width = 32, heads = 2, layers = 2, cross_every = 1, rank = 8, dropout = 0 }
[model.segmenter]
widths = [16, 16, 16, 16]
heads = [1, 1, 1, 1]
depths = [1, 1, 1, 1]
decoder_width = 16
close_up = 1.25
[model.decoder]
pretrained = ""
vocabulary = 384
width = 32
heads = 4
key_heads = 2
layers = 1
feed_forward = 64
stop_token = 1
max_tokens = 40
[loss]
bce = 5
[segment]
epochs = 2
simulated = 400
batch = 4
muon = true
segmenter_rate = 6e-3
[query]
epochs = 1
simulated = 100
unseen = 40
batch = 8
qformer_rate = 3e-3
[caption]
epochs = 20
simulated = 100
batch = 8
segmenter_rate = 3e-5
qformer_rate = 5e-3
decoder_rate = 1e-2
"""
