"""A fourth model family, whole in one file: it says whether a frame is dark or bright."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from lesioncap.app.reporting.reporter import Reporter
from lesioncap.calibration.families.base import AgreementMetric, Family
from lesioncap.calibration.quantization.agreement import Match
from lesioncap.calibration.quantization.config import decode_step
from lesioncap.engine import Frame, Result, Token
from lesioncap.engine.bundle.manifest import Decoding
from lesioncap.engine.bundle.preprocessing import Preprocessing
from lesioncap.engine.decoding.decoder import TokenSequence
from lesioncap.engine.io.pixels import resize
from lesioncap.engine.runtime.pipeline import Pipeline
from lesioncap.engine.runtime.task import ModelInput, ModelOutput
from lesioncap.models.config import Config, DecoderConfig
from lesioncap.models.families import ModelFamily
from lesioncap.models.layers.t5 import Decoder, memory_table
from lesioncap.models.network import Network
from lesioncap.models.stages import Stage, decoder_stages, flatten, pairs
from lesioncap.training.families import TrainingFamily
from lesioncap.training.recipes.fields import Phase, Recipe
from lesioncap.training.task import TrainingTask
from lesioncap.training.text.tokenizer import make_tokenizer
from torch import nn

CAPTIONS, SIDE = ("A dark frame.", "A bright frame."), 8
ENTRY_POINTS = {
    "pipelines": "ToyPipeline",
    "networks": "NETWORK",
    "training": "TRAINING",
    "calibration": "CALIBRATION",
    "reporters": "REPORTER",
}


def draw(index, severity=None):
    """Odd frames are bright."""
    return Frame(np.random.default_rng(index).integers(0, 80, (32, 32, 3), np.uint8) + np.uint8(170 * (index % 2)))


# The runtime


@dataclass(frozen=True)
class ToyInput(ModelInput):
    shout: bool

    def tensors(self):
        return {"image": self.image}


@dataclass(frozen=True, kw_only=True)
class ToyResult(Result):
    brightness: float | None = None


class ToyPipeline(Pipeline):
    frame_stages, options, result_type = ("look",), ("shout",), ToyResult

    def prepare(self, frame, shout=False):
        return ToyInput(resize(frame.pixels, SIDE), (0, 0, *frame.pixels.shape[1::-1]), shout)

    def refuse(self, model_input):
        return None

    def coroutine(self, task, row):
        outputs = self.outputs(row, "descriptor")
        sequence = TokenSequence({"descriptor": self.frames.view("descriptor", row)}, task.params)
        yield [sequence]
        return ModelOutput(outputs, [sequence])

    def describe(self, model_input, output):
        text = self.tokenizer.decode(output.tokens)
        text = text.upper() if model_input.shout else text
        brightness = round(float(output.outputs["descriptor"].mean()), 2)
        return {"caption": text, "tokens": [Token(text, None)], "token_ids": output.tokens, "brightness": brightness}

    def evidence(self, row):
        return np.zeros(0), self.frames.read("descriptor", row)[0]


# The network


class ToyConfig(Config, frozen=True, tag="toy"):
    decoder: DecoderConfig = DecoderConfig(None, None, 280, width=32, heads=2, layers=1, feed_forward=32, max_tokens=16)


class ToyNetwork(Network):
    def __init__(self, config, tokenizer):
        super().__init__()
        self.config, self.tokenizer = config, tokenizer
        self.project, self.decoder = nn.Linear(3, config.decoder.width), Decoder(config.decoder, graph=False)

    def start_from_pretrained(self, whole=True):
        return set()

    def look(self, image):
        return [image.float().mean((1, 2)) / 255]

    def memory(self, descriptor):
        return flatten(self.decoder.cross_attention_kv(self.project(4 * descriptor - 2)[:, None]))

    def step(self, tokens, slot, position, mask, *keys_values):
        no_bias = torch.zeros(1, 1, 1, 1)
        logits, _, cache = self.decoder.step(tokens, slot, position, mask, no_bias, pairs(keys_values))
        return [logits, tokens * 0, *cache]

    def stages(self):
        decoder = self.config.decoder
        memory, cache = memory_table(decoder, 1, self.dtype_name)
        table = memory | {"image": ("uint8", (SIDE, SIDE, 3)), "descriptor": ("float32", (3,))}
        return {
            "look": Stage.of("look", self.look, table, ["image"], ["descriptor"]),
            "memory": Stage.of("memory", self.memory, table, ["descriptor"], memory),
            **decoder_stages(
                self.step, table, list(memory), cache, 1, decoder.vocabulary, Decoding(decoder.max_tokens)
            ),
        }

    def manifest_fields(self):
        decoding = Decoding(self.config.decoder.max_tokens)
        return {"labels": (), "preprocessing": Preprocessing(SIDE, 1), "decoding": decoding}


NETWORK = ModelFamily(ToyConfig, ToyNetwork)

# Training


class ToyRecipe(Recipe[ToyConfig], frozen=True):
    fit: Phase = Phase()


class ToyTask(TrainingTask):
    recipe_type, phases, needs_data, templates = ToyRecipe, ("fit",), None, True

    def build(self, earlier):
        self.model = ToyNetwork(self.recipe.model, make_tokenizer(self.recipe.model.decoder, CAPTIONS * 5))
        self.frozen = set()

    def begin(self, name, fresh):
        pass

    def epoch(self, name, phase, seed):
        return 150, iter(range(150))

    def loss(self, name, phase):
        def of_frame(index):
            model = self.model
            (descriptor,) = model.look(torch.from_numpy(draw(index).pixels)[None])
            tokens = torch.tensor([[0, *model.tokenizer.encode(CAPTIONS[index % 2]).ids, 1]])
            logits = model.decoder.teacher_forced(tokens[:, :-1], pairs(model.memory(descriptor)), torch.zeros(1))[0]
            return F.cross_entropy(logits[0], tokens[0, 1:])

        return of_frame

    def rate(self, parameter, phase, epoch):
        return phase.decoder_rate

    def set_mode(self, phase):
        self.model.train()

    def validate(self, name=None):
        return {}

    def region_kind(self):
        return "glare"

    def caption_tokens(self):
        return []


TRAINING = TrainingFamily(lambda: ToyTask, draw, lambda frame, rng: frame // 2 + 30, lambda labels: list(CAPTIONS))

# Calibration, evaluation and reports


def same_brightness(reference, tested):
    errors = []
    for model_input, output in zip(reference.inputs, reference.outputs, strict=True):
        tested.encode([model_input], range(1))
        errors.append(np.abs(tested.evidence(range(1))[1] - output.outputs["descriptor"]).max())
    return Match(share=float(np.mean(np.array(errors) < 0.01)), error=float(np.mean(errors)))


def evaluate(evaluation, captioned):
    evaluation.add_means([(sample, {"exact": sample.caption == result.caption}) for sample, result in captioned.pairs])


CALIBRATION = Family(
    "anything",
    AgreementMetric("brightnesses", "grade", 0.97, same_brightness),
    {"step": decode_step("decoder")},
    evaluate,
)


class ToyReporter(Reporter):
    def remarks(self, result):
        return [f"brightness {result.brightness}"]

    def columns(self, labels):
        return ["brightness"]


REPORTER = ToyReporter()
