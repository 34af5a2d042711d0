"""The status page in headless Chromium."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select

from vmap_conformance.cli.main import main

FLAGS = """headless disable-gpu disable-quic no-first-run disable-background-networking
disable-component-update disable-sync"""


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    driver = shutil.which("chromedriver")
    assert options.binary_location and driver, "install chromium and chromium-driver"
    for flag in FLAGS.split() + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def page(browser, tmp_path):
    def load(*options, state=""):
        assert main(["table", "--format", "html", "-o", str(tmp_path / "page.html"), *options]) == 0
        browser.get(f"{(tmp_path / 'page.html').as_uri()}#{state}")
        return lambda selector: browser.find_element("css selector", selector)

    yield load
    assert browser.get_log("browser") == []


def ops(browser):
    return [cell.text for cell in browser.find_elements("css selector", "#grid tbody th")]


def test_filters_are_kept_in_the_url(browser, page):
    find = page(state="release=2.13&check=vmap&status=wrong")
    find("[name=q]").send_keys("index_fill")
    browser.refresh()
    assert ops(browser) == ["index_fill"]
    Select(find("[name=rules]")).select_by_value("on")
    assert (ops(browser), "rules=on" in browser.current_url) == ([], True)


def test_a_cell_opens_by_keyboard(browser, page):
    find = page(state="release=2.13&q=aten::histc")
    find("#grid td").send_keys(Keys.ARROW_RIGHT)
    browser.switch_to.active_element.send_keys(Keys.ENTER)
    assert "vmap-conformance explain histc vmap_nested" in find("dialog").text
    browser.switch_to.active_element.send_keys(Keys.ESCAPE)
    assert browser.switch_to.active_element.accessible_name == "fallback aten::histc"


def test_a_phone_needs_no_sideways_scrolling_of_the_page(browser, page):
    metrics = {"width": 375, "height": 700, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    page()
    width = browser.execute_script("return document.documentElement.scrollWidth")
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    assert width <= 375


def test_names_and_notes_stay_text(browser, page, tmp_path):
    name, note = "<img/src=x>", "</script><b>bold</b>"
    (tmp_path / "torch-2.13").mkdir()
    (tmp_path / "torch-2.13" / "cpu-float64.txt").write_text(f"format 1\n[{name}]\nwrong: vmap")
    (tmp_path / "notes.txt").write_text(f"[{name}]\nvmap: {note}")
    find = page("--expected", str(tmp_path))
    find("#grid td").click()
    assert note in find("dialog").text
    assert f"explain '{name}' vmap" in find("dialog").text
    assert browser.find_elements("css selector", "img, b") == []
