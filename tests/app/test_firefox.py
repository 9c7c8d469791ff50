"""The main paths of the page, the report and the live page, in Firefox."""

import shutil
import signal
import sys
from pathlib import Path

import pytest
from browsing import H264, live, running
from clinical import write_video
from hosting import encoded, eventually
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module")
def firefox(downloads):
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    driver = shutil.which("geckodriver") or shutil.which("geckodriver", path=Path(sys.prefix, "conda/bin"))
    if not (program and driver):
        pytest.skip("needs firefox and geckodriver")
    options = webdriver.FirefoxOptions()
    options.binary_location = program
    options.add_argument("-headless")
    options.set_preference("browser.download.folderList", 2)
    options.set_preference("browser.download.dir", str(downloads))
    # Given both programs, Selenium downloads nothing and reports to no one.
    with webdriver.Firefox(options, webdriver.FirefoxService(driver)) as firefox:
        firefox.implicitly_wait(60)
        yield firefox


def find(firefox, selector):
    return firefox.find_element("css selector", selector)


def text(firefox, selector):
    return firefox.execute_script("return document.querySelector(arguments[0])?.innerText ?? ''", selector)


def test_files_go_from_the_page_to_a_report_that_can_be_explored(firefox, engine, frames, downloads, tmp_path):
    (tmp_path / "a.png").write_bytes(encoded(frames[1]))
    write_video(tmp_path / "b.mp4", [frames[0]] * 4, **H264)
    with running(engine) as client:
        firefox.get(str(client.base_url))
        find(firefox, "#file").send_keys(f"{tmp_path / 'a.png'}\n{tmp_path / 'b.mp4'}")
        find(firefox, "[aria-label='Download: Report']").click()
        assert text(firefox, ".status").startswith("Worst grade overall: MES 3, in 1 of 2 series")
    report = downloads / "a.png and 1 more-report.html"
    eventually(lambda: report.exists() and report.read_bytes().endswith(b"</html>\n"))
    firefox.get(report.as_uri())
    find(firefox, ".list input").send_keys("a.png")
    assert "MES 0-1" in text(firefox, ".list tbody") and "b.mp4" not in text(firefox, ".list tbody")
    find(firefox, ".timeline").send_keys(Keys.END, Keys.ENTER)
    assert "frame 3" in text(firefox, "dialog h2")
    ActionChains(firefox).move_to_element(find(firefox, "dialog .caption [data-region]")).perform()
    assert find(firefox, "dialog .outline.lit").is_displayed()
    firefox.back()
    eventually(lambda: not text(firefox, "dialog"))
    assert firefox.current_url == report.as_uri()


def test_the_live_page_shows_a_grade_keeps_a_frame_and_ends(firefox, frames, downloads, tmp_path):
    with live(write_video(tmp_path / "v.mp4", [frames[0]] * 600, **H264), "--view") as (process, url):
        firefox.get(url)
        eventually(lambda: text(firefox, "#verdict .badge") == "MES 3")
        assert firefox.execute_script("return document.querySelector('canvas').width") == 256
        ActionChains(firefox).send_keys("k").perform()
        eventually(lambda: list(downloads.glob("*.overlay.png")))
        process.send_signal(signal.SIGINT)
        eventually(lambda: "has ended" in text(firefox, "#alarm"))
        assert text(firefox, "#verdict") == "No result"
