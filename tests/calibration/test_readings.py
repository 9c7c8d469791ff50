import numpy as np
import pytest
from lesioncap.calibration.dataset import matching, read_samples
from lesioncap.engine import InputError
from PIL import Image

LABELS = "file,mes,mes_by,source,bleeding\na.png,2,,ward,yes\nb.png,0,model,Archive,\nc.png,,,ward,\n"
READINGS = """\
file,reader,view,vascular_pattern,erythema,bleeding,ulceration,bleeding_boxes,ulceration_boxes
a.png,x,ok,obliterated,marked,none,erosions,,"10 20 50 60;70 0 100 10.5"
a.png,y,ok,reduced,marked,none,ulcers,,
b.png,x,ok,normal,none,none,none,,
b.png,y,blur,,,,,,
"""


def read(folder, readings=READINGS, labels=LABELS):
    for name in "abc":
        Image.new("RGB", (20, 10)).save(folder / f"{name}.png")
    (folder / "labels.csv").write_text(labels)
    (folder / "Readings.CSV").write_text(readings)
    return read_samples(folder)


def test_readings_views_and_boxes(tmp_path):
    a, b, c = samples = read(tmp_path)
    assert [sample.view for sample in samples] == ["ok", "unclear", None]
    assert (a.levels("ulceration"), b.levels("erythema"), c.levels("bleeding")) == ([1, 2], [0], [])
    assert (a.by_expert, b.by_expert) == (True, False)
    assert (a.supplied(), a.levels("bleeding")) == ({"bleeding": "yes"}, [0, 0])  # the prompt's findings stay apart
    (marked,) = a.places("ulceration")  # the reader who gave no box is not taken to have seen none
    wanted = np.zeros((10, 20), bool)
    wanted[2:6, 2:10] = wanted[:2, 14:] = True
    assert np.array_equal(marked.draw((10, 20)), wanted)
    assert [place.draw((10, 20)).any() for place in a.places("bleeding")] == [False, False]
    assert matching(samples, "Source = archive") == [b]
    with pytest.raises(InputError, match="COLUMN=VALUE"):
        matching(samples, "site")


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeffFindings, 2026\n\n" + READINGS.replace("\n", "\r\n\r\n"),
        READINGS.replace(",", ";").replace("10.5", "10,5"),
        READINGS.replace(",", "\t").replace('"', ""),
        READINGS.upper().replace("A.PNG", "a.png").replace("B.PNG", "b.png").replace("_", " "),
        READINGS.replace("10 20 50 60", "10, 20, 50, 60").replace("70 0 100 10.5", "70,0,100,10.5"),
    ],
)
def test_readings_as_spreadsheets_save_them(tmp_path, saved):
    assert read(tmp_path, saved) == read(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("10 20 50 60", "100 200 500 560", "line 2: a box .* not in pixels"),
        ("10 20 50 60", "0.1 0.2 0.5 0.6", "fractions"),
        ("10 20 50 60", "50 20 10 60", "x0 y0 x1 y1"),
        ("none,erosions", "none,none", "line 2: ulceration is marked"),
        ("reduced", "patchy", "line 3: vascular pattern is one of"),
        ("a.png,y", "a.png,x", "two different readings"),
        ("blur", "blurr", "line 5: a view is one of"),
        ("b.png,y", "labels.csv,y", "not among the folder's frames"),
    ],
)
def test_a_doubtful_reading_is_named(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, READINGS.replace(old, new))


def test_an_unrelated_view_column_is_ignored_with_a_note(tmp_path, capsys):
    samples = read(tmp_path, "file,bleeding\na.png,none\n", "file,view\na.png,retroflexed\nb.png,other\n")
    assert [sample.view for sample in samples] == [None, None]
    assert "`view` column" in capsys.readouterr().err
