import io
import re

import numpy as np
import pytest
from browsing import serious_violations, watched
from clinical import MODEL, graded, record, shades, tool, vessel, write_dicom, write_video
from lesioncap.app.cli.main import main
from lesioncap.app.families.colitis.reporter import LUX
from lesioncap.app.families.ivus.reporter import PLAQUECAP
from lesioncap.app.reporting.html import report_html, report_of
from lesioncap.app.reporting.overlay import Backdrop, draw_overlay
from lesioncap.engine import Frame, Result
from PIL import Image
from playwright.sync_api import expect

RED = (190, 60, 50)


@pytest.fixture
def visit(browser):
    with watched(browser) as page:
        yield lambda path: page.goto(path.as_uri()) and page


def written(path, results, reporter, frame, name="a"):
    path.write_text(report_html(report_of([frame] * len(results), results, reporter, name)), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def episodes(tmp_path_factory):
    """A minute with two episodes of MES 3, from 10 to 20 and from 40 to 43 seconds."""
    labels = ["3" if 20 <= at < 40 or 80 <= at < 86 else "0-1" for at in range(120)]
    results, frame = [graded(at, label, at / 2) for at, label in enumerate(labels)], np.full((32, 32, 3), RED, np.uint8)
    return written(tmp_path_factory.mktemp("report") / "r.html", results, LUX, Frame(frame), "colon.mp4")


def test_pointing_at_a_word_lights_its_region_and_markup_stays_text(visit, tmp_path):
    video = write_video(tmp_path / "<!--<script><img src=x onerror=alert(1)>.mkv", shades(60))
    labels = ["0-1"] * 20 + ["3"] * 30 + [None] * 10
    record(video, [graded(at, label, at / 10, str(video), "2") for at, label in enumerate(labels)], tmp_path, "dual")
    page = visit(tmp_path / "report.html")
    assert page.inner_text("h2") == str(video) and not page.locator("img").count()
    headline = "Worst sustained grade: MES 3, from 0:02.0 to 0:04.9; 50 of 60 frames were judged (10 unsuitable)."
    assert page.inner_text(".conclusion") == headline
    assert "50 judged, 10 unsuitable" in page.inner_text("section")
    assert "not a medical device" in page.inner_text("header")
    card = page.locator(".card").first
    assert "Predicted MES 3, supplied MES 2" in card.inner_text()
    assert card.locator(".grades label").all_inner_texts() == ["MES 0-1 · 10%", "MES 2 · 10%", "MES 3 · 80%"]
    lit = "outlines => outlines.map(outline => outline.classList.contains('lit'))"
    for word, expected in (("3:", [True, False]), ("disease.", [False, True])):
        card.locator(".caption").get_by_text(word).hover()
        assert card.locator(".outline").evaluate_all(lit) == expected
    card.locator("h3").hover()
    card.locator(".outline .shade").nth(1).hover()
    assert card.locator(".caption .lit").all_inner_texts() == ["disease."]


def test_a_picture_is_enlarged_and_nothing_tints_it(browser, episodes):
    def colours(part):
        pixels = np.asarray(Image.open(io.BytesIO(part.screenshot())).convert("RGB")).astype(int)
        middle = pixels[len(pixels) // 2, pixels.shape[1] // 2]
        side = min(pixels.shape[:2])
        inside = pixels[side * 7 // 32, (pixels.shape[1] - side) // 2 + side * 7 // 32]  # the first region's centre
        return np.abs(inside - middle).max(), (pixels[..., 2] > 200).sum()

    with watched(browser) as page:
        page.goto(episodes.as_uri())
        small = page.locator(".card image").first.bounding_box()["width"]
        page.locator(".card .enlarge").first.click()
        picture = page.locator("dialog .picture")
        assert page.locator("dialog image").bounding_box()["width"] > 1.5 * small
        page.locator("dialog .caption [data-region]").first.hover()
        tint, cyan = colours(picture)
        assert tint < 3 and cyan > 1000
        page.locator("dialog").get_by_text("Hide outlines").click()
        assert colours(picture)[1] < 0.2 * cyan
        page.get_by_text("Zoom in").click()
        assert float(picture.get_attribute("viewBox").split()[2]) == pytest.approx(32 / 1.5)


def test_an_overlay_tints_nothing():
    result = Result(**vars(graded(0, "3")) | {"heat": np.ones((4, 4), np.float32), "field": [0, 0, 32, 32]})
    drawn = np.asarray(draw_overlay(Backdrop.of(Frame(np.full((32, 32, 3), RED, np.uint8))), result, LUX))[:512]
    assert 0.9 < (drawn == RED).all(2).mean() < 1


def test_each_episode_has_a_picture_and_back_returns(browser, episodes):
    with watched(browser) as page:
        page.goto(episodes.as_uri())
        for band, frames in ((".band.worst", range(20, 40)), (".band.severe", range(80, 86))):
            box = page.locator(band).bounding_box()
            page.mouse.click(box["x"] + 2, box["y"] + 30)
            heading = page.inner_text("dialog h2")
            assert "MES 3" in heading and int(re.search(r"frame (\d+)", heading)[1]) in frames
            page.evaluate("history.back()")
            expect(page.locator("dialog")).to_have_count(0)
        assert page.url == episodes.as_uri()
        assert page.locator(".card.key small").all_inner_texts()[-1] == "Episode of MES 3"


def test_the_plot_works_by_keyboard(visit, episodes):
    page = visit(episodes)
    for _ in range(4):
        page.keyboard.press("Tab")
    assert page.locator(".timeline:focus").count() == 1
    for key in ("End", "ArrowLeft", "Enter", "ArrowRight"):
        page.keyboard.press(key)
    assert "frame 119" in page.inner_text("dialog h2")
    page.keyboard.press("Escape")
    expect(page.locator(".timeline:focus")).to_have_count(1)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_tablet_gets_legible_labels_a_first_tap_and_either_theme(browser, episodes, scheme):
    with watched(browser, viewport={"width": 700, "height": 1000}, has_touch=True, color_scheme=scheme) as page:
        page.goto(episodes.as_uri())
        page.locator(".caption [data-region]").first.tap()
        assert page.locator(".outline.lit").count() == 1
        page.wait_for_function("() => document.querySelector('.plot .mark').getBoundingClientRect().height >= 13")
        assert page.evaluate("document.documentElement.scrollWidth") <= 700
        red = int(page.evaluate("getComputedStyle(document.body).backgroundColor").partition("(")[2].split(",")[0])
        assert (red < 40) == (scheme == "dark") and not serious_violations(page)
        page.locator(".enlarge").first.tap(position={"x": 3, "y": 3})
        assert page.locator("dialog").count() == 1 and not serious_violations(page)


def test_every_still_is_in_a_list_that_is_searched_and_sorted(browser, tmp_path):
    (folder := tmp_path / "stills").mkdir()
    (folder / "notes.txt").write_text("Not a picture.")
    labels = ["3" if at % 15 == 14 else None if at == 7 else "0-1" for at in range(90)]
    for at in range(90):
        Image.fromarray(shades(1)[0]).save(folder / f"s{at:02}.png")
    results = [graded(0, label, source=str(folder / f"s{at:02}.png")) for at, label in enumerate(labels)]
    record(folder, results, tmp_path / "out", "lux", numbers=range(90))
    with watched(browser) as page:
        page.goto((tmp_path / "out/report.html").as_uri())
        results = page.locator(".list td:nth-child(2)")
        assert results.all_inner_texts() == ["MES 3"] * 6 + ["MES 0-1"] * 83 + ["Unsuitable", "Passed over"]
        assert page.locator(".card image").count() == 90
        page.locator(".list th").get_by_text("File").click()
        assert results.all_inner_texts()[:2] == ["Passed over", "MES 0-1"]
        for typed, reason in (("NOTES", "Not an image"), ("s07.p", "It is dark.")):
            page.fill(".list input", typed)
            assert results.count() == 1 and reason in page.inner_text(".list tbody")
        page.locator(".list td button").click()
        assert "s07.png" in page.inner_text("dialog h2")


def test_with_more_stills_than_pictures_the_worst_are_shown_and_the_size_is_bounded(monkeypatch):
    monkeypatch.setattr("lesioncap.app.reporting.html.data.MAX_PICTURES", 10)
    monkeypatch.setattr("lesioncap.app.reporting.html.data._PICTURE_BYTES", 300_000)
    noise = Frame(np.random.default_rng(0).integers(0, 256, (600, 800, 3), np.uint8))
    data = report_of([noise] * 40, [graded(0, "3" if at % 5 == 2 else "2") for at in range(40)], LUX, "a")
    cards = data["series"][0]["cards"]
    assert [card["record"]["grade"]["label"] for card in cards].count("3") == 8 and len(data["list"]["rows"]) == 40
    assert len(cards) == 10 and 100_000 < sum(len(card["picture"]["url"]) for card in cards) < 401_000


def test_an_ivus_card_has_labelled_figures_and_three_contours(visit, tmp_path):
    results = [vessel(at, 2 + abs(at - 5), at / 10) for at in range(10)]
    page = visit(written(tmp_path / "r.html", results, PLAQUECAP, Frame(shades(1)[0]), "</script>"))
    assert page.locator(".plot .name").all_text_contents() == ["Lumen area (mm²)", "Plaque burden (%)"]
    card = page.locator(".card.key")
    figures = ["Lumen area\n0.25 mm²", "Vessel area\n6.25 mm²", "Plaque burden\n96%"]
    assert card.locator(".figures div").all_inner_texts() == figures
    assert card.locator(".legend li").all_inner_texts() == ["Outer contour", "Lumen", "Plaque, 11 to 1 o'clock, 75 px"]
    outer, _, plaque = (card.locator(".outline").nth(index).bounding_box() for index in range(3))
    assert plaque["y"] > outer["y"] + 5 and plaque["x"] > outer["x"] + 5 and not serious_violations(page)


def test_one_frame_has_a_layout_of_its_own(visit, tmp_path):
    page = visit(written(tmp_path / "r.html", [graded(0, "0-1")], LUX, Frame(shades(1)[0])))
    text = page.inner_text("main")
    assert "Grade: MES 0-1." in text and "Mayo endoscopic subscore" in text
    assert not re.search(r"1 of 1|Highest|Frames:", text) and not page.locator(".card.key, .list").count()
    assert page.locator(".card image").bounding_box()["height"] > 440


def test_every_printed_page_has_the_name_the_date_and_the_notice(visit, tmp_path):
    results = [graded(0, "2") for _ in range(14)]
    visit(written(tmp_path / "r.html", results, LUX, Frame(shades(1)[0]), "examination")).pdf(path=tmp_path / "r.pdf")
    pages = tool("pdftotext", tmp_path / "r.pdf", "-").stdout.split("\f")[:-1]
    assert len(pages) > 2
    for number, text in enumerate(pages, 1):
        assert re.search(r"examination · made \d{4}-\d\d-\d\d .* not a medical device", text)
        assert f"Page {number} of {len(pages)}" in text and "Hide outlines" not in text


def test_the_demo_writes_a_report_each_time(visit, tmp_path):
    for name in ("report.html", "report-2.html"):
        assert main(["demo", "--out", str(tmp_path), "--threads", "1"]) == 0
        page = visit(tmp_path / name)
        assert "Synthetic" in page.inner_text("h2") and page.locator(".card image").count() == 3


def test_every_series_is_listed_under_the_overall_result(visit, tmp_path):
    paths = [write_dicom(tmp_path / f"study/{at:02}/IM1", shades(1)) for at in range(53)]
    results = [graded(0, "3" if at else "0-1", source=str(path)) for at, path in enumerate(paths)]
    record(tmp_path / "study", results, tmp_path, "lux", numbers=range(53))
    page = visit(tmp_path / "report.html")
    assert page.inner_text(".conclusion").startswith("Worst grade overall: MES 3, in 52 of 53 series")
    assert page.locator(".list td:nth-child(2)").all_inner_texts() == ["MES 3"] * 52 + ["MES 0-1"]


def test_a_line_breaks_at_damaged_and_at_missing_frames(visit, tmp_path):
    damaged = [Result(None, at, "error", "It is damaged.", time_s=at / 10, model=MODEL) for at in range(8, 18)]
    before, after = ([vessel(at, 5, at / 10) for at in span] for span in (range(8), range(18, 30)))
    for results in (before + damaged + after, before + after):
        page = visit(written(tmp_path / "r.html", results, PLAQUECAP, Frame(shades(1)[0], pixel_aspect=2)))
        assert page.get_attribute(".plot path.lumen", "d").count("M") == 2
    shown = page.locator(".card image").first.bounding_box()
    assert shown["width"] == pytest.approx(2 * shown["height"], abs=1)
