"""The contract that every back end keeps."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from lesioncap.benchmarks.gpu.parity import check_a_b_a
from lesioncap.engine.decoding.search import DecodingParams
from lesioncap.models.colitis.heads import levels_of


def exact(captioner):
    return captioner.backend.precision == "fp32"


def assert_same_captions(captioner, ours, theirs):
    """In fp32 no token differs. A lower precision may flip a few near-ties."""
    different = sum(a.token_ids != b.token_ids for a, b in zip(ours, theirs, strict=True))
    assert different <= (0 if exact(captioner) else 2)


class BackendContract:
    """A subclass supplies the fixture `captioner`, which has `lux-mini` on the back end under test."""

    @pytest.fixture
    def pipeline(self, captioner):
        return captioner.pipeline

    def test_golden_cases_pass(self, captioner):
        assert captioner.verify() == 2

    @pytest.mark.parametrize("beams", [1, 4])
    def test_tokens_equal_the_default_back_ends(self, captioner, mini_float, frames, beams):
        assert_same_captions(captioner, *(list(c.caption_many(frames, beams=beams)) for c in (captioner, mini_float)))

    def test_cached_logits_equal_uncached_up_to_the_limit(self, captioner, pipeline, mini_model, frames):
        model, row = mini_model[0], range(1)
        (output,) = pipeline.infer([pipeline.probe(frames[0])], DecodingParams(1))
        tokens = np.random.default_rng(0).integers(2, 300, 96).tolist()
        names = ("visual", "lesion_maps", "finding_logits")
        visual, maps, findings = (torch.from_numpy(pipeline.frames.read(name, row)).float() for name in names)
        cached = np.stack(list(pipeline.decoder().score(output.sequences[0], tokens)))
        logits, _ = model(torch.tensor([[0, *tokens[:-1]]]), visual, model.graph(visual, maps), levels_of(findings))
        assert np.abs(cached - logits[0].log_softmax(1).numpy()).max() < (1e-3 if exact(captioner) else 0.5)

    @pytest.mark.parametrize("beams", [1, 4])
    def test_no_result_depends_on_its_neighbours(self, captioner, frames, beams):
        first, *_ = captioner.caption_many(frames[:5], beams=beams)
        *_, last = captioner.caption_many([*frames[7:11], frames[0]], beams=beams)
        assert first == last
        assert first.token_ids == captioner.caption(frames[0], beams=beams).token_ids

    def test_logits_do_not_move_with_the_neighbours_content(self, pipeline, frames):
        decoded = "logits" if pipeline.backend.step == "stage" else "trace"  # a fused step keeps only the best logit

        def first_row(chosen):
            pipeline.infer([pipeline.probe(frames[i]) for i in chosen], DecodingParams(20, 20))
            return pipeline.decoder().space.read(decoded, range(1))

        assert np.array_equal(first_row([0, 1, 2]), first_row([0, 6, 7]))

    def test_frames_a_b_a(self, pipeline, frames):
        check_a_b_a(pipeline, frames[0], frames[2])

    def test_threads_get_what_they_would_in_series(self, captioner, frames):
        with ThreadPoolExecutor(4) as pool:
            together = list(pool.map(captioner.caption, frames))
        in_series = [captioner.caption(frame) for frame in frames]
        if captioner.backend.encode_rows == 1:
            assert together == in_series
        else:  # the number of frames that are encoded together chooses the kernels, and so the last digits
            assert_same_captions(captioner, together, in_series)
            for ours, theirs in zip(together, in_series, strict=True):
                assert ours.grade.probabilities == pytest.approx(theirs.grade.probabilities, abs=0.02)

    def test_any_call_may_be_a_threads_first(self, captioner):
        def on_a_new_thread(function, *arguments):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(function, *arguments).result()

        backend, values = captioner.backend, np.arange(12, dtype=np.int32).reshape(4, 3)
        source, target = (on_a_new_thread(backend.allocate, values.shape, "int32") for _ in range(2))
        on_a_new_thread(backend.write, source, values)
        on_a_new_thread(backend.copy, target[1:3], source[2:4])
        assert on_a_new_thread(backend.read, target).tolist() == [[0, 0, 0], [6, 7, 8], [9, 10, 11], [0, 0, 0]]
