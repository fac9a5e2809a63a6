import pytest
from playwright.sync_api import expect, sync_playwright

from tests.interop.console.chromium import CHROMIUM, launch

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture
def page(browser, cluster):
    """In a zone that is neither UTC nor the brokers'. It may raise no error, and ask no other site."""
    url = cluster.nodes[1].console_url
    permissions = ["clipboard-read", "clipboard-write"]
    context = browser.new_context(
        base_url=url, timezone_id="Europe/Berlin", ignore_https_errors=True, permissions=permissions
    )
    page, errors, requested = context.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
    page.on("request", lambda request: requested.append(request.url))
    yield page
    context.close()
    assert errors == []
    assert [each for each in requested if not each.removeprefix("blob:").startswith(url)] == []
