import json
from dataclasses import astuple, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lesioncap.app.cli.main import main
from lesioncap.calibration.dataset import Sample, read_samples, select
from lesioncap.calibration.evaluation.colitis import finding_statistics
from lesioncap.calibration.evaluation.evaluate import evaluate
from lesioncap.calibration.evaluation.findings import add_findings
from lesioncap.calibration.evaluation.metrics import bootstrap, kappa, mean_of, overlap
from lesioncap.calibration.evaluation.results import Evaluation
from lesioncap.calibration.evaluation.text_metrics import caption_statistics
from lesioncap.calibration.readings import Lesions, Reading
from lesioncap.engine import Result, Token
from lesioncap.engine.families.colitis.text.observed import observed
from lesioncap.engine.result import Region
from pycocoevalcap.bleu.bleu import Bleu
from sklearn.metrics import cohen_kappa_score


def test_kappa_and_overlap_by_hand():
    # Squared disagreement is 1 in 4 frames; by chance it would be 20 in 16 pairs.
    assert kappa(np.array([0, 1, 2, 2]), np.array([0, 1, 2, 1])) == pytest.approx(1 - (1 / 4) / (20 / 16))
    assert overlap(np.array([1, 1, 1, 0], bool), np.array([0, 1, 1, 1], bool)) == (2 / 3, 1 / 2)


@given(st.integers(0, 999))
def test_kappa_and_bleu_equal_their_references(seed):
    rng = np.random.default_rng(seed)
    truth, predicted = rng.integers(4, size=(2, 30))
    assert kappa(truth, predicted) == pytest.approx(cohen_kappa_score(truth, predicted, weights="quadratic"))
    ours, theirs = ([" ".join(rng.choice(list("abc"), rng.integers(1, 14))) for _ in range(5)] for _ in range(2))
    wanted = Bleu().compute_score(*({i: [t] for i, t in enumerate(texts)} for texts in (theirs, ours)), verbose=0)[0][3]
    assert caption_statistics(ours, theirs)["bleu_4"](np.arange(5)) == pytest.approx(wanted, abs=1e-3)


def test_findings_by_hand(data):
    def pair(index, levels, caption, box=None):
        places = (Lesions("bleeding", ((0, 0, 50, 50),)),)
        readings = tuple(
            Reading(r, "ok", (("bleeding", x),), places * bool(x)) for r, x in zip("ab", levels, strict=True)
        )
        regions = [Region("bleeding", box, [], "centre", 1)] if box else []
        tokens = [Token(caption, 0 if box else None)]
        result = Result(None, 0, "ok", caption=caption, regions=regions, tokens=tokens, observed=observed(caption))
        return Sample(data / f"{index}.png", readings=readings), result

    pairs = [
        pair(0, (0, 0), "No bleeding."),
        pair(1, (0, 0), "Mucosal bleeding.", [0, 0, 9, 9]),  # unsupported
        pair(2, (0, 1), "Mucosal bleeding.", [10, 10, 90, 90]),  # in one reader's box
        pair(3, (2, 2), "Luminal bleeding.", [100, 100, 250, 250]),  # centred outside it
        pair(4, (2, 1), "Marked erythema."),  # omitted
    ]
    add_findings(evaluation := Evaluation(5), pairs, ["bleeding"])
    values = {name: estimate.value for name, estimate in evaluation.metrics.items()}
    readers = [([0, 0, 0, 2, 2], [0, 1, 1, 2, 0]), ([0, 0, 1, 2, 1], [0, 1, 1, 2, 2])]
    assert values["bleeding_kappa"] == pytest.approx(np.mean([kappa(*np.array(x)) for x in readers]), abs=1e-4)
    assert (values["unsupported_bleeding"], values["bleeding_recall"], values["pointing"]) == (0.3333, 0.5, 0.5)


def test_a_paired_interval_sees_a_gain_that_separate_ones_hide(tmp_path):
    samples, scores = [Sample(tmp_path / str(i)) for i in range(60)], np.random.default_rng(0).random(60)
    better, worse = Evaluation(60), Evaluation(60)
    better.add(samples[::-1], {"score": mean_of(scores[::-1] + 0.01)})
    worse.add(samples[:50], {"score": mean_of(scores[:50])})
    assert better.metrics["score"].low < worse.metrics["score"].high
    assert astuple(better.minus(worse)["score"]) == (0.01, 0.01, 0.01, 50)


def test_intervals_widen_when_frames_share_a_patient():
    values = np.repeat([0, 1] * 5, 10)
    alone = bootstrap(mean_of(values), [str(i) for i in range(100)])
    grouped = bootstrap(mean_of(values), [str(i // 10) for i in range(100)])
    assert (alone.value, alone.high - alone.low) == pytest.approx((0.5, 0.196), abs=0.03)
    assert grouped.high - grouped.low > 0.5
    assert bootstrap(mean_of([1, 0]), ["a", "a"]).low is None


def test_caption_metrics_by_hand():
    captions = ["there is marked erythema and bleeding", "a deep ulcer is seen here"]
    references = ["there is marked erythema without bleeding", "a deep ulcer is seen here"]
    statistics = caption_statistics(captions, references) | finding_statistics(captions, references)
    scores = {name: statistic(np.arange(2)) for name, statistic in statistics.items()}
    assert scores["bleu_4"] == pytest.approx((11 / 12 * 8 / 10 * 6 / 8 * 4 / 6) ** 0.25)
    assert scores["rouge_l"] == pytest.approx((5 / 6 + 1) / 2)
    assert scores["meteor_nltk"] == pytest.approx((5 / 6 * (1 - 0.5 * (2 / 5) ** 3) + 1 - 0.5 / 6**3) / 2)
    assert (scores["finding_f1"], scores["hallucination_rate"]) == pytest.approx((4 / 5, 1 / 3))
    assert 5 < scores["cider"] < 10


def test_evaluate_reports_what_the_labels_allow(mini, data, monkeypatch):
    monkeypatch.setattr("lesioncap.calibration.evaluation.metrics.RESAMPLES", 20)
    samples = select(read_samples(data), "test")
    bare = evaluate(mini, [replace(sample, mes=(), mask=None) for sample in samples])
    assert set(bare.metrics) == {"suitable", "position_agreement", "every_finding_stated", "conflicts"}

    samples = [replace(sample, caption=mini.caption(sample.file).caption.partition(": ")[2]) for sample in samples]
    samples[0], samples[1] = replace(samples[0], mes=(3,)), replace(samples[1], mes=(1, 2))
    samples[3] = replace(samples[3], mes=(3,), by_expert=False)
    full = evaluate(mini, samples)
    values = {name: estimate.value for name, estimate in full.metrics.items()}
    assert full.confusion["3"] == {"0-1": 1, "2": 0, "3": 4}
    assert (full.metrics["accuracy"].frames, values["recall_3"], values["bleu_4"]) == (10, 0.8, 1)
    assert full.metrics["dice"].frames == 8 and values["dice"] > values["iou"] > 0.3
    assert (values["hallucination_rate"], values["position_agreement"]) == (0, 1)


def test_evaluate_scores_views_and_findings_and_compares_two_models(read_data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("lesioncap.calibration.evaluation.metrics.RESAMPLES", 20)
    command = ["evaluate", "--data", str(read_data), "--device", "cpu", "--out", str(tmp_path / "frames.jsonl")]
    assert main([*command, "--against", "lux-mini", "--robustness", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    values = {name: estimate["value"] for name, estimate in report["metrics"].items()}
    assert [values[name] for name in ("usable_graded", "blur_refused", "pointing")] == [1, 1, 1]
    assert values["mean_finding_kappa"] > 0.8 and values["third_exposure_grade_changed"] == 0
    assert report["differences"]["quadratic_kappa"] == {"value": 0, "low": 0, "high": 0, "frames": 9}
    rows = [json.loads(line) for line in (tmp_path / "frames.jsonl").read_text().splitlines()]
    assert [row["status"] == "ok" for row in rows] == [row["labelled"]["view"] == "ok" for row in rows]

    assert main(command) == 1 and "--overwrite" in capsys.readouterr().err
    assert main([*command, "--overwrite", "--where", "view=blur"]) == 0
    assert "on 3 frames" in capsys.readouterr().out
