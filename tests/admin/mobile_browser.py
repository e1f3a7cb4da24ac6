"""Chromium with a mobile viewport. PURVEY_TEST_SCREENSHOTS=DIR saves screenshots."""

import os
from pathlib import Path

from playwright.sync_api import expect

from tests.admin.sample_supplier import KEYS

VIEWPORT_WIDTH = 360
TIMEOUT_MILLISECONDS = 60_000
# Returns the text of the elements that extend past the viewport or clip their own content.
LIST_CLIPPED_ELEMENTS = """width => [...document.querySelectorAll("body *")]
    .filter(e => e.checkVisibility() && !e.matches("input, select, option, textarea, svg *"))
    .filter(e => e.getBoundingClientRect().right > width + 1 || getComputedStyle(e).overflow != "visible"
        && (e.scrollWidth > e.clientWidth + 1 || e.scrollHeight > e.clientHeight + 1))
    .map(e => e.textContent.trim().slice(0, 40))"""


class MobileBrowser:
    def __init__(self, browser, locale):
        size = {"width": VIEWPORT_WIDTH, "height": 740}
        self.page = browser.new_page(viewport=size, is_mobile=True, locale=locale)
        self.page.set_default_timeout(TIMEOUT_MILLISECONDS)
        self.page_errors = []
        self.page.on("pageerror", lambda error: self.page_errors.append(str(error)))
        self.page.on(
            "console", lambda line: "Security Policy" in line.text and self.page_errors.append(line.text)
        )

    def click_control(self, name):
        self.page.get_by_role("link", name=name).or_(self.page.get_by_role("button", name=name)).first.click()
        self.page.wait_for_load_state()

    def get_field(self, name):
        return self.page.locator(f'[name="f.{name}"]')

    def fill_field(self, label, text):
        self.page.get_by_label(label).first.fill(text)

    def sign_in(self):
        self.fill_field("操作员密钥", KEYS["小王"])
        self.click_control("登录")

    def assert_text(self, text, screenshot_name=None):
        expect(self.page.locator("main")).to_contain_text(
            text, use_inner_text=True, timeout=TIMEOUT_MILLISECONDS
        )
        self.page.wait_for_load_state()
        assert self.page.locator("html").evaluate("page => page.scrollWidth") <= VIEWPORT_WIDTH
        assert self.page.evaluate(LIST_CLIPPED_ELEMENTS, VIEWPORT_WIDTH) == []
        assert not self.page_errors
        if screenshot_name and (output_directory := os.environ.get("PURVEY_TEST_SCREENSHOTS")):
            self.page.screenshot(
                path=Path(output_directory) / f"{screenshot_name}.png", full_page=True, caret="initial"
            )
