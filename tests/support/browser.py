"""Open a report in a real browser."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
NO_NETWORK = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
# Text that would change the page if anything took it for HTML, a template or a formula.
MARKUP = '<img src=x onerror="alert(1)"></pre><script>alert(2)</script> &amp; {{ 7 * 7 }} $x^2$ <b id="planted">'

# CI installs a browser, and must not pass without one.
needs_browser = pytest.mark.skipif(not BROWSER and not os.environ.get("CI"), reason="install Chromium")


@contextmanager
def opened(path, width=1100):
    """Yield the page. Then assert that it made no request and no error, holds no active element, and fits the width."""
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=BROWSER, args=NO_NETWORK) as browser,
    ):
        page = browser.new_page(viewport={"width": width, "height": 800})
        events = []
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", lambda error: events.append(str(error)))
        page.goto(path.as_uri())
        yield page
        assert events == [path.as_uri()]
        assert page.locator("script, img, iframe, link, #planted").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= width
