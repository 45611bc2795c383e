"""Every page in headless Chromium. Skipped unless chromium and chromedriver are on PATH."""

import os
import shutil
import warnings

import nibabel as nib
import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select

import freqseg

FLAGS = "headless disable-gpu disable-quic no-first-run disable-background-networking"
FLAGS += " disable-component-update disable-sync"


@pytest.fixture(scope="module")
def browser():
    executable, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (executable and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = executable
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in FLAGS.split() + ["no-sandbox"] * is_root:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


@pytest.fixture(scope="module")
def pages(browser, manifest, run, study, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pages")
    freqseg.inspect(manifest).save(directory / "data.html")
    freqseg.report(study).save(directory / "study.html")
    shutil.copy(run / "report.html", directory / "run.html")
    return directory


@pytest.mark.parametrize("width", [1280, 360])
@pytest.mark.parametrize("page", ["data", "run", "study"])
def test_page_is_responsive_self_contained_and_escapes_names(browser, pages, unsafe_names, page, width):
    screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.get((pages / f"{page}.html").as_uri())
    for summary in browser.find_elements("css selector", "summary"):
        summary.click()

    assert unsafe_names[0] in browser.find_element("css selector", "main").text
    assert not browser.find_elements("css selector", "[onerror], script")
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    images = browser.execute_script("return [...document.images].map(i => [i.src, i.naturalWidth, i.width])")
    assert len(images) >= 2
    assert all(
        source.startswith("data:") and natural_width and shown_width > 120
        for source, natural_width, shown_width in images
    )
    assert browser.get_log("browser") == []  # A blocked request for another file would be logged.
    link = browser.find_elements("css selector", "nav a")[-1]
    link.click()
    assert browser.find_element("css selector", ":target h2").text == link.text


@pytest.fixture(scope="module")
def batch_page(browser, manifest, run, tmp_path_factory):
    """Six masks with unsafe names, of which one is edited."""
    directory = tmp_path_factory.mktemp("masks")
    with warnings.catch_warnings(action="ignore", category=freqseg.FreqsegWarning):
        path = freqseg.predict(run, manifest, directory)[0].mask
        mask = nib.load(path)
        array = np.array(mask.dataobj)
        array[2:8, 2:8, 1:7] = 1
        nib.Nifti1Image(array, mask.affine).to_filename(path)
        freqseg.predict(run, manifest, directory)
    return directory / "report.html"


@pytest.mark.parametrize("width", [1280, 360])
def test_batch_page_moves_through_slices_and_filters_cases(browser, batch_page, unsafe_names, width):
    def list_visible_cards():
        return [card for card in browser.find_elements("css selector", "article") if card.is_displayed()]

    screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.get(batch_page.as_uri())
    assert not browser.find_elements("css selector", "[onerror]")
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert len(list_visible_cards()) == 6
    Select(browser.find_element("id", "status")).select_by_value("edited")
    (card,) = list_visible_cards()
    assert unsafe_names[0] in card.text and "Prediction before the edit" in card.text

    slider, tiles, contours, number = (
        card.find_element("css selector", selector) for selector in ("input", ".tiles", ".contours", "output")
    )
    slider.send_keys(Keys.HOME)
    first_number = int(number.text)
    slider.send_keys(Keys.RIGHT)
    assert int(number.text) == first_number + 1
    assert tiles.rect["y"] - contours.rect["y"] == pytest.approx(tiles.rect["height"], abs=1)
    assert tiles.rect["width"] > 200
    assert browser.execute_script("return arguments[0].decode().then(() => true)", contours)
    browser.find_element("id", "contours").click()
    assert not contours.is_displayed()
    browser.find_element("id", "search").send_keys("no such case")
    assert not list_visible_cards()
    assert browser.get_log("browser") == []
