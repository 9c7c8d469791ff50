import pytest
from clinical import MODEL, graded, record, shades, vessel, write_dicom, write_video
from lesioncap.app.cli.main import main
from lesioncap.app.families.ivus.reporter import PLAQUECAP
from lesioncap.app.reporting.html import report_html, report_of
from lesioncap.engine import Frame, Result


@pytest.fixture
def visit(browser):
    """Opens a report, which must raise no error and ask for nothing."""
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))
    yield lambda path: page.goto(path.as_uri()) and page
    page.close()
    assert not faults


def test_pointing_at_a_word_lights_its_region_and_markup_stays_text(visit, tmp_path):
    video = write_video(tmp_path / "<!--<script><img src=x onerror=alert(1)>.mkv", shades(60))
    labels = ["0-1"] * 20 + ["3"] * 30 + [None] * 10
    record(video, [graded(at, label, at / 10, str(video), "2") for at, label in enumerate(labels)], tmp_path, "dual")
    page = visit(tmp_path / "report.html")
    assert page.inner_text("h2") == str(video) and not page.locator("img").count()
    headline = "Worst sustained grade: MES 3, from 0:02.0 to 0:04.9; 50 of 60 frames were judged (10 unsuitable)."
    assert page.inner_text(".conclusion") == headline
    assert "50 judged, 10 unsuitable" in page.inner_text("section") and "not a medical device" in page.inner_text(
        "header"
    )
    assert page.locator(".plot .segment").count() == 1 and page.locator(".card image").count() == 12
    card = page.locator(".card").first
    assert "Predicted MES 3, supplied MES 2" in card.inner_text()
    assert card.locator(".grades label").all_inner_texts() == ["MES 0-1 · 10%", "MES 2 · 10%", "MES 3 · 80%"]
    opacities = "paths => paths.map(path => +getComputedStyle(path).fillOpacity)"
    for word, expected in (("3:", [0.15, 0]), ("disease.", [0, 0.15]), ("MES", [0, 0])):
        card.locator(".caption").get_by_text(word).hover()
        assert card.locator(".picture path").evaluate_all(opacities) == expected
    card.locator(".picture path").nth(1).hover()
    assert card.locator(".caption .lit").all_inner_texts() == [" disease."]
    page.locator(".plot .marker.key").last.click()
    assert "frame 20" in page.inner_text(".card:focus h3")


def test_a_pullback_in_memory_plots_lumen_and_burden(visit, tmp_path):
    results = [vessel(at, 2 + abs(at - 5), at / 10) for at in range(10)]
    data = report_of([Frame(picture) for picture in shades(10)], results, PLAQUECAP, "</script>")
    (tmp_path / "r.html").write_text(report_html(data), encoding="utf-8")
    page = visit(tmp_path / "r.html")
    assert page.locator(".plot .name").all_text_contents() == ["Lumen area (mm²)", "Plaque burden (%)"]
    assert "Lumen 0.25 mm²" in page.inner_text(".card.key") and page.locator(".card.key path.wall").count() == 1


def test_the_demo_writes_a_report_each_time(visit, tmp_path):
    for name in ("report.html", "report-2.html"):
        assert main(["demo", "--out", str(tmp_path), "--threads", "1"]) == 0
        page = visit(tmp_path / name)
        assert "Synthetic" in page.inner_text("h2") and page.locator(".card image").count() == 3


def test_every_series_is_listed_under_the_overall_result(visit, tmp_path):
    paths = [write_dicom(tmp_path / f"study/{at:02}/IM1", shades(1)) for at in range(23)]
    results = [graded(0, "3" if at else "0-1", source=str(path)) for at, path in enumerate(paths)]
    record(tmp_path / "study", results, tmp_path, "lux", numbers=range(23))
    page = visit(tmp_path / "report.html")
    assert page.inner_text(".conclusion").startswith("Worst grade overall: MES 3, in 22 of 23 series")
    assert page.locator(".overall td:nth-child(2)").all_inner_texts() == ["MES 3"] * 22 + ["MES 0-1"]


def test_a_line_breaks_at_damaged_and_at_missing_frames(visit, tmp_path):
    damaged = [Result(None, at, "error", "It is damaged.", time_s=at / 10, model=MODEL) for at in range(8, 18)]
    before, after = ([vessel(at, 5, at / 10) for at in span] for span in (range(8), range(18, 30)))
    for results in (before + damaged + after, before + after):
        data = report_of([Frame(shades(1)[0], pixel_aspect=2)] * 30, results, PLAQUECAP, "a")
        (tmp_path / "r.html").write_text(report_html(data), encoding="utf-8")
        page = visit(tmp_path / "r.html")
        assert page.get_attribute(".plot path.lumen", "d").count("M") == 2
    shown = page.locator(".card image").first.bounding_box()
    assert shown["width"] == pytest.approx(2 * shown["height"], abs=1)
