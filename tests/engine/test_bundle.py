import json
import re

import pytest
from lesioncap.engine import Captioner, InputError, ModelError
from lesioncap.engine.bundle import golden
from lesioncap.engine.bundle.manifest import Bundle, new_bundle, seal


def edit(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_bundle_runs_from_a_path_with_spaces_and_accents(bundle_copy, mini_float, frames):
    assert Captioner.load(bundle_copy, "cpu").caption(frames[0]) == mini_float.caption(frames[0])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "step.onnx").unlink(), "step.onnx is missing"),
        (lambda f: (f / "weights.safetensors").write_bytes(b"0"), "weights.safetensors does not match its checksum"),
        (lambda f: (f / "manifest.json").write_text("{"), "manifest.json is invalid"),
        (lambda f: (f / "manifest.json").unlink(), "has no manifest.json"),
        (lambda f: edit(f, format=4, novelty=1), "format 4 .* upgrade lesioncap"),
        (lambda f: edit(f, files={"../secret": "0"}), "manifest.json is invalid"),
        (lambda f: edit(f, files={}), "does not list"),
    ],
)
def test_damage_is_one_clear_sentence(bundle_copy, damage, message):
    damage(bundle_copy)
    with pytest.raises(ModelError, match=message) as raised:
        Captioner.load(bundle_copy, "cpu")
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("field", ["probabilities", "heat", "log_probabilities"])
def test_a_machine_that_disagrees_is_refused_on_first_load(bundle_copy, field):
    manifest, path = Bundle.open(bundle_copy).manifest, bundle_copy / golden.GOLDEN
    cases = json.loads(path.read_text())
    cases[-1][field] = [value + 0.2 for value in cases[-1][field]]
    path.write_text(json.dumps(cases))
    seal(bundle_copy, manifest)
    for _ in range(2):  # a failure leaves no stamp
        with pytest.raises(ModelError, match="wrong answers"):
            Captioner.load(bundle_copy, "cpu")


def test_unknown_and_unexported_models_name_the_way_on():
    with pytest.raises(ModelError, match="lux-mini, lux-base"):
        Captioner.load("lux-maxi")
    with pytest.raises(ModelError, match="lesioncap verify lux-base"):
        Captioner.load("lux-base", "cpu")


def test_only_a_bundle_is_replaced_and_only_when_asked(bundle_copy):
    with pytest.raises(InputError, match="--overwrite"), new_bundle(bundle_copy, False):
        pass
    with pytest.raises(KeyboardInterrupt), new_bundle(bundle_copy, True):
        raise KeyboardInterrupt
    assert Bundle.open(bundle_copy)
    (bundle_copy / "notes.txt").touch()
    with pytest.raises(InputError, match="more than a bundle"), new_bundle(bundle_copy, True):
        pass


def test_the_shipped_bundle_holds_no_path_of_the_machine_that_made_it(mini_bundle):
    for name in mini_bundle.manifest.files:
        assert not re.search(rb"site-packages|\.py\b\", line", mini_bundle.path(name).read_bytes()), name
