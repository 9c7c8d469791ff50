import pytest
from lesioncap.calibration.dataset import Sample, read_samples, select
from lesioncap.engine import InputError
from lesioncap.engine.families.colitis.text.prompt import parse_grade

CLEAN = 'file,mes,caption,split\nim/a.png,2,"Erosions, no ulcer.",train\nim/b.png,0-1,,test\n'


@pytest.fixture
def read(tmp_path):
    (tmp_path / "im").mkdir()
    for name in "ab":
        (tmp_path / "im" / f"{name}.png").touch()

    def reader(text, encoding="utf-8"):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        return read_samples(tmp_path)

    return reader


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "Colitis study, 2026\n\n" + CLEAN + ",,,\n\n",
        "FILE; MES ;Caption;Split\nim\\a.png;2,0;Erosions, no ulcer.;Training\nim\\b.png;0 \u2013 1;;TEST\n",
        "split\tnote\tmes\tfile\tcaption\ntrain\tx\tMayo 2\tim/a.png\tErosions,  no ulcer.\ntest\t\t0/1\tim/b.png\n",
        CLEAN + CLEAN,
        CLEAN.replace("train", "Train."),
    ],
)
def test_a_table_as_people_save_it(read, tmp_path, text):
    assert read(text) == [
        Sample(tmp_path / "im/a.png", (2,), "Erosions, no ulcer.", split="train"),
        Sample(tmp_path / "im/b.png", (0, 1), split="test"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("0-1", "01-Feb"), "line 3: `01-Feb` is not a grade"),
        (CLEAN.replace("b.png", "c.png"), "line 3: there is no file `im/c.png`"),
        (CLEAN.replace('"', ""), "line 2 has more cells"),
        (CLEAN + "im/a.png,3,,train\n", "line 4: im/a.png is listed twice"),
        (CLEAN.replace("file", "name"), "no header row"),
        (CLEAN.replace("caption", "MES"), "two `mes` columns"),
        (CLEAN.replace('ulcer."', "ulcer."), "line 3"),
        ("file,mes\n", "holds no images"),
    ],
)
def test_an_ambiguous_table_names_the_cause(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_another_encoding_is_named(read):
    with pytest.raises(InputError, match="UTF-8"):
        read(CLEAN, "utf-16")


def test_class_folders_as_the_public_sets_ship(tmp_path):
    names = [
        "patients/17/Mayo 3/a.bmp",
        "test_set/Mayo 0/b.bmp",
        "ulcerative-colitis-grade-1-2/c.JPG",
        "x/d.png",
        "x/._d.png",
    ]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    found = [(sample.mes, sample.group, sample.split) for sample in read_samples(tmp_path)]
    assert found == [((3,), "17", None), ((0,), None, "test"), ((1, 2), None, None), ((), None, None)]


def test_grades_become_targets(tmp_path):
    targets = {
        text: Sample(tmp_path, parse_grade(text)).target(["0-1", "2", "3"]).tolist() for text in ("1", "0-1", "1-2")
    }
    assert targets == {"1": [1, 0, 0], "0-1": [1, 0, 0], "1-2": [0.5, 0.5, 0]}
    assert parse_grade("4") is parse_grade("3-1") is parse_grade("2.5") is None
    with pytest.raises(InputError, match="none of the labels"):
        Sample(tmp_path, (0,)).target(["2", "3"])


def test_a_missing_split_lists_the_others(read):
    with pytest.raises(InputError, match="only test, train"):
        select(read(CLEAN), "dev")
