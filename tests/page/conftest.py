import pytest
from playwright.sync_api import expect

from harness.browser import chromium
from tests.support.tools import missing

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser(request):
    with chromium() as found:
        if not found:
            missing(request, "there is no Chromium; run scripts/fetch-browser")
        yield found


@pytest.fixture
def visit(browser):
    """A page may raise nothing, break no policy, and ask no other host."""
    contexts, faults = [], []

    def open_page(server, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda said: "Policy" in said.text and faults.append(said.text))
        page.on("request", lambda sent: sent.url.startswith(server.url) or faults.append(sent.url))
        page.goto(server.url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults
