"""Training PlaqueCap: the segmenter, then the Q-Former alone, then both through the frozen language model."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...calibration.dataset import Sample
from ...calibration.evaluation.text_metrics import cider
from ...engine.bundle.manifest import RegionKind
from ...engine.decoding.search import DecodingParams
from ...engine.errors import InputError
from ...engine.families.ivus.captions import plaque_templates
from ...models.backend import torch_pipeline
from ...models.checkpoint import Header
from ...models.config import PlaqueConfig
from ...models.network import Network
from ...models.plaquecap.network import PlaqueCap
from ...models.plaquecap.sam import PATCH
from .. import losses
from ..phase import autocast
from ..recipes.fields import Phase, Recipe
from ..task import Seed, TrainingTask, load_batches
from ..text.tokenizer import check_captions, make_tokenizer
from .examples import FIRST_SEED, Example, Examples

_FRESH = 2 * FIRST_SEED  # from here on, the seeds of frames that are used once
_KEPT_BYTES = 4e9  # of frames with their SAM tokens
_STATISTICS_FRAMES, _VALIDATION_FRAMES = 64, 48


@dataclass(frozen=True)
class CaptionExample:
    """A frame for captions. SAM is frozen, so its tokens are computed once."""

    example: Example
    tokens: Tensor | None  # None for a frame that is shown once, and without them


class PlaqueTask(TrainingTask):
    recipe_type = Recipe[PlaqueConfig]
    phases = ("segment", "query", "caption")
    needs_data = None
    model: PlaqueCap

    def build(self, earlier: tuple[Network, set[str], Header] | None) -> None:
        config = self.recipe.model
        if unmasked := next((sample for sample in (*self.samples, *self.validation) if not sample.mask), None):
            raise InputError(f"PlaqueCap learns from masks, and {unmasked.file} has none; fill in its `mask`.")
        texts = [text for sample in self.samples for text in sample.plaque_captions]
        self.templates = not texts
        for sample in (*self.samples, *self.validation):
            if len(sample.plaque_captions) > 1:
                Examples([sample], config.size, config.segmenter.lumen)[0]  # raises if they do not fit its plaques
        for name in self.phases:
            phase = getattr(self.recipe, name)
            if phase.epochs and not self._samples(name, phase, ()):
                raise InputError(f"[{name}] has no frames: give --data with masks and captions, or set `simulated`.")
        if earlier and earlier[0].config != config:
            raise InputError("The checkpoint to start from is not the model that the recipe's [model] describes.")
        if earlier:
            self.model, self.frozen = earlier[:2]  # type: ignore[assignment]
        else:
            self.model = PlaqueCap(config, make_tokenizer(config.decoder, texts or plaque_templates() * 5))
            self.frozen = self.model.start_from_pretrained()
        captions = [(s.file, text, len(self._encode(text))) for s in self.samples for text in s.plaque_captions]
        check_captions(self.model.tokenizer, captions, config.decoder.max_tokens)
        self._cache: dict[Sample | int, CaptionExample] = {}
        self._words = torch.tensor(sorted({t for text in {*texts, *plaque_templates()} for t in self._encode(text)}))

    @torch.no_grad()
    def begin(self, name: str, fresh: bool) -> None:
        model = self.model
        if name != "segment" and not model.mixer.dense.centre.any():
            frames = self._with_sam_tokens(self._samples(name, getattr(self.recipe, name), ())[:_STATISTICS_FRAMES])
            qformer = model.config.qformer
            if not (
                qformer.pretrained and qformer.encoder_width == model.config.sam.channels
            ):  # it learnt on SAM's own
                model.standardise.fit(torch.stack([frame.tokens for frame in frames if frame.tokens is not None]))
            _, boxes, masks, _ = self._plaques(frames)
            _, dense = model.prompt_tokens(boxes, masks)
            model.mixer.dense.fit(dense)

    def epoch(self, name: str, phase: Phase, seed: Seed) -> tuple[int, Iterator[Any]]:
        samples = self._samples(name, phase, seed)
        order, steps = np.random.default_rng(seed).permutation(len(samples)), math.ceil(len(samples) / phase.batch)
        if name == "segment":
            return steps, load_batches(self._examples(samples, seed), order.tolist(), phase.batch, self.device)
        return steps, (
            self._with_sam_tokens([samples[index] for index in part]) for part in np.array_split(order, steps)
        )

    def loss(self, name: str, phase: Phase) -> Callable[[Any], Tensor]:
        if name == "segment":
            return lambda examples: self._segmentation(examples)[0]
        return self._query if name == "query" else partial(self._joint, phase)

    def rate(self, parameter: str, phase: Phase, epoch: int) -> float:
        if parameter.startswith(("sam", "decoder")):  # they train only where they have no pretrained weights
            return phase.decoder_rate if parameter.startswith("decoder") else 0
        return phase.segmenter_rate if parameter.startswith("segmenter") else phase.qformer_rate

    def set_mode(self, phase: Phase) -> None:
        self.model.train()

    @torch.no_grad()
    def validate(self, name: str | None = None) -> dict[str, float | None]:
        samples: Sequence[Sample | int] = self.validation or range(1000, 1000 + _VALIDATION_FRAMES)
        self.model.eval()
        if name == "query":
            soft, texts = self._prefixes(self._with_sam_tokens(samples))
            logits, targets = self._nearest_words(soft, texts)
            known = targets != losses.IGNORED
            return {"word_accuracy": round((logits.argmax(2) == targets)[known].float().mean().item(), 4)}
        examples, scores = self._examples(samples), []
        for batch in load_batches(examples, range(len(samples)), 8, self.device):
            wall = self._segmentation(batch)[1] > 0.5
            scores.append(losses.dice(wall.float(), self._stack(batch, "target")[:, 2] / 255))
        found = {"dice": round(torch.cat(scores).mean().item(), 4)}
        return found | ({"cider": self._cider()} if name == "caption" and self.recipe.caption.patience else {})

    def _cider(self) -> float | None:
        """Returns the CIDEr of some validation frames' captions, each written from the frame's labelled mask."""
        pipeline, pairs = torch_pipeline(self.model, Header("validation", self.model.config)), []
        for sample in [sample for sample in self.validation if sample.caption][:_VALIDATION_FRAMES]:
            model_input = pipeline.prepare(sample.frame(()), mask=sample.mask)
            (output,) = pipeline.infer([model_input], DecodingParams(self.model.decoding.max_tokens), False)
            regions = pipeline.describe(model_input, output)["regions"]
            pairs += [(region.caption, [text]) for region, text in zip(regions, sample.plaque_captions, strict=False)]
        self.sample_captions = [caption for caption, _ in pairs[:4]]
        return round(float(cider(*zip(*pairs, strict=True)).mean()), 4) if pairs else None

    def region_kind(self) -> RegionKind:
        return "plaque"

    def caption_tokens(self) -> list[tuple[str | None, list[int]]]:
        return [(sample.group, self._encode(text)) for sample in self.samples for text in sample.plaque_captions]

    def _segmentation(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        """Returns eq. 6's loss, and each cell's probability of being wall."""
        target, weights = self._stack(examples, "target") / 255, self.recipe.loss
        logits = self.model.segmenter(self._stack(examples, "image"))[0].permute(0, 3, 1, 2)
        logits = F.interpolate(logits, scale_factor=2.0, mode="bilinear")
        probability = logits.sigmoid()
        wall = probability[:, 0] * (1 - probability[:, 1]) if logits.shape[1] == 2 else probability[:, 0]
        bce = F.binary_cross_entropy_with_logits(logits, target[:, : logits.shape[1]])
        return weights.bce * bce + weights.dice * (1 - losses.dice(wall, target[:, 2]).mean()), wall

    def _query(self, frames: Sequence[CaptionExample]) -> Tensor:
        return self._embedding_loss(*self._prefixes(frames))

    def _joint(self, phase: Phase, frames: Sequence[CaptionExample]) -> Tensor:
        """Eq. 8. Each prompt is cut from the segmenter's own wall, so the caption loss reaches it too."""
        weights, stop = self.recipe.loss, self.model.decoding.end
        with torch.set_grad_enabled(phase.segmenter_rate > 0):
            segmentation, wall = self._segmentation([frame.example for frame in frames])
        soft, texts = self._prefixes(frames, F.avg_pool2d(wall, 2))
        if not texts:
            return segmentation + soft.sum()
        tokens = [torch.tensor([stop, *self._encode(text)], device=self.device) for text in texts]
        padded = pad_sequence(tokens, True, losses.IGNORED)[:, : self.model.decoding.max_tokens + 1]
        logits = self.model.decoder.teacher_forced(soft, padded[:, :-1].clamp(min=0))
        caption = losses.caption_loss(logits, padded[:, 1:], phase.label_smoothing)
        loss = segmentation + weights.caption * caption
        return loss + weights.alignment * self._embedding_loss(soft, texts) if weights.alignment else loss

    def _embedding_loss(self, soft: Tensor, texts: Sequence[str]) -> Tensor:
        """Draws each query to the embedding of the caption's word at its place.

        A frozen language model repeats its prefix readily, and this costs a twentieth of a pass through it.
        """
        logits, targets = self._nearest_words(soft, texts)
        distance = -logits.gather(2, targets.clamp(min=0)[..., None])[..., 0] * (targets != losses.IGNORED)
        return losses.caption_loss(logits, targets, 0) + 0.1 * distance.sum() / max(distance.numel(), 1)

    def _nearest_words(self, soft: Tensor, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Returns scores (plaques, queries, words) by distance to each word's embedding, and the target words."""
        words = self._words.to(self.device)
        table = self.model.decoder.embedding.weight.detach()[words].float()
        with torch.autocast(self.device.type, enabled=False):
            squared = soft.square().sum(2, keepdim=True) - 2 * soft @ table.T + table.square().sum(1)
        targets = torch.full(soft.shape[:2], losses.IGNORED, device=self.device)
        for row, text in zip(targets, texts, strict=True):
            tokens = torch.tensor(self._encode(text)[:-1][: len(row)], device=self.device)
            row[: len(tokens)] = torch.searchsorted(words, tokens).clamp(max=len(words) - 1)
        return -squared * (16 / table.square().sum(1).mean()), targets

    def _prefixes(self, frames: Sequence[CaptionExample], wall: Tensor | None = None) -> tuple[Tensor, list[str]]:
        """Returns every plaque's soft prefix and caption. With `wall`, mask prompts are cut from that prediction."""
        owners, boxes, masks, texts = self._plaques(frames)
        if wall is not None:  # near the true plaque, the predicted wall stands for it
            masks = wall[owners] * F.max_pool2d(masks, 3, 1, 1)
        blank = self.model.standardise.centre.expand((self.model.config.size // PATCH) ** 2, -1)
        tokens = torch.stack([blank if frame.tokens is None else frame.tokens.float() for frame in frames])
        images = self._stack([frame.example for frame in frames], "image")
        return self.model.soft_prefix(tokens[owners], boxes, masks, images[owners]), texts

    def _plaques(self, frames: Sequence[CaptionExample]) -> tuple[list[int], Tensor, Tensor, list[str]]:
        """Returns every plaque's frame index, box, mask prompt and caption."""
        owners = [index for index, frame in enumerate(frames) for _ in frame.example.plaques]
        plaques = [plaque for frame in frames for plaque in frame.example.plaques]
        side = self.model.config.size // 4
        boxes = np.array([box for box, _, _ in plaques], np.float32).reshape(-1, 4)
        masks = np.array([mask for _, mask, _ in plaques], np.float32).reshape(-1, side, side)
        texts = [text for _, _, text in plaques]
        return owners, torch.from_numpy(boxes).to(self.device), torch.from_numpy(masks).to(self.device), texts

    def _with_sam_tokens(self, samples: Sequence[Sample | int]) -> list[CaptionExample]:
        """Returns the samples' examples with SAM's tokens, which are cached up to a memory limit."""
        found: dict[Sample | int, CaptionExample] = {
            seed: CaptionExample(self._examples([seed])[0], None)
            for seed in samples
            if isinstance(seed, int) and seed >= _FRESH
        }
        new = [sample for sample in samples if sample not in self._cache and sample not in found]
        for start in range(0, len(new), 4):
            part = self._examples(new[start : start + 4])
            examples = [part[index] for index in range(len(part.samples))]
            with torch.no_grad(), autocast(self.device):
                tokens = self.model.sam(self._stack(examples, "image")).half()
            made = dict(zip(part.samples, map(CaptionExample, examples, tokens), strict=True))
            found |= made
            if (len(self._cache) + len(new)) * (tokens[0].nbytes + 3 * examples[0].image.nbytes) < _KEPT_BYTES:
                self._cache |= made
        return [found.get(sample) or self._cache[sample] for sample in samples]

    def _samples(self, name: str, phase: Phase, seed: Seed) -> list[Sample | int]:
        """Returns an epoch's samples; an integer is a simulated frame's seed.

        The segmenter gets new simulated frames in every epoch. Those for captions recur, so their SAM tokens are
        cached.
        """
        if name != "segment" and not self.templates:
            return [sample for sample in self.samples if sample.caption]
        count = phase.simulated if name == "segment" else phase.unseen
        fresh = np.random.default_rng([*seed, 2]).integers(_FRESH, 2**62, count).tolist()
        if name == "segment":
            return [*self.samples, *fresh]
        simulated = range(FIRST_SEED, FIRST_SEED + phase.simulated)
        return [*(sample for sample in self.samples if sample.caption), *simulated, *fresh]

    def _examples(self, samples: Sequence[Sample | int], seed: Seed | None = None) -> Examples:
        segmenter = self.model.config.segmenter
        return Examples(samples, self.model.config.size, segmenter.lumen, seed, segmenter.close_up)

    def _stack(self, examples: Sequence[Example], name: str) -> Tensor:
        return torch.from_numpy(np.stack([getattr(example, name) for example in examples])).to(self.device)

    def _encode(self, text: str) -> list[int]:
        return [*self.model.tokenizer.encode(text, add_special_tokens=False).ids, self.model.decoding.end]
