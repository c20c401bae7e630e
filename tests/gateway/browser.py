"""The system's Chromium, driven through Playwright."""

import contextlib
import shutil

from playwright.async_api import async_playwright, expect

BROWSERS = (
    "chromium",
    "chromium-browser",
    "google-chrome",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
)
DESKTOP = {"width": 1440, "height": 900}
PHONE = {"width": 360, "height": 740}

expect.set_options(timeout=60_000)


@contextlib.asynccontextmanager
async def chromium():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    assert path, "Chromium is not installed; `make test` installs it"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path)
        try:
            yield browser
        finally:
            await browser.close()


@contextlib.asynccontextmanager
async def visiting(browser, url, viewport=DESKTOP):
    """Fails if the page throws, breaks its Content-Security-Policy, or asks any other origin for anything."""
    origin, faults = url.partition("/#")[0], []
    async with await browser.new_context(
        viewport=viewport, permissions=["clipboard-read", "clipboard-write"]
    ) as context:
        page = await context.new_page()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(origin) or faults.append(request.url))
        await page.goto(url)
        try:
            yield page
        finally:
            assert not faults


async def cells(rows):
    """The text of each cell of each row."""
    return await rows.evaluate_all("rows => rows.map(row => [...row.children].map(cell => cell.textContent))")
