"""How a reply reads, in Chromium: its Markdown, its replay, and what is said when it ends."""

import json
import re

import pytest
from playwright.sync_api import expect

from harness.server import wait_until
from tests.support.page import choose, finished, say

pytestmark = pytest.mark.slow

PHONE = {"width": 360, "height": 640}
CODE = "def f():\n    return 1 < 2"
REPLY = (
    f"**Bold** <b>text</b> ![a](http://host.invalid/a.png) [b](javascript:alert(1))\n\n"
    f"- one\n- two\n\n```python\n{CODE}\n```"
)
MONOSPACE = re.compile("monospace")


def bind_replies(page, text):
    """Has the real model write this text."""

    def bound(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | {"choice": [text]}))

    page.route("**/v1/chat/completions", bound)


def test_a_reply_is_markdown_that_can_be_copied(visit, tiny):
    page = visit(tiny, permissions=["clipboard-read", "clipboard-write"])
    bind_replies(page, REPLY)
    finished(reply := say(page, "Hi"))
    shown = reply.locator(".markdown")
    expect(shown.locator("strong")).to_have_text("Bold")
    expect(shown.get_by_role("listitem")).to_have_text(["one", "two"])
    expect(shown.locator("pre")).to_have_css("font-family", MONOSPACE)
    expect(shown).to_contain_text("<b>text</b>")
    expect(shown.get_by_role("link")).to_have_attribute("href", "http://host.invalid/a.png")
    expect(reply.locator(".answer")).to_be_hidden()
    assert not page.locator("img, b").count()
    for name, text in ("Copy code", CODE), ("Copy reply", REPLY):
        reply.get_by_role("button", name=name).click()
        assert page.evaluate("navigator.clipboard.readText()") == text


def test_any_object_is_asked_for_and_shown_as_code(visit, tiny):
    choose(page := visit(tiny), max_tokens=3)
    page.locator("#schema-box summary").click()
    page.locator("#schema").fill('{"type": "json_object"}')
    reply = say(page, "Hi")
    assert finished(reply).startswith("{")
    expect(reply.locator(".answer")).to_have_css("font-family", MONOSPACE)


def test_on_a_phone_the_slider_stays_and_the_replay_is_beside_it(visit, tiny):
    choose(page := visit(tiny, viewport=PHONE), max_tokens=900, preset="fast")
    finished(reply := say(page, "Hi"))
    slider = reply.get_by_role("slider")
    slider.scroll_into_view_if_needed()
    before = slider.bounding_box()
    slider.click(position={"x": 0.2 * before["width"], "y": 5})
    expect(reply.locator(".step")).to_contain_text("Step")
    assert slider.bounding_box() == before
    # Not the last guess, as a step that ends a block has none.
    expect(reply.locator(".answer > :not(.given)").last).to_be_in_viewport()
    heights = [each.bounding_box()["height"] for each in page.locator("button:visible").all()]
    assert min(heights) >= 44


def test_the_header_does_not_hide_the_focused_control(visit, tiny):
    choose(page := visit(tiny, viewport={"width": 360, "height": 400}), max_tokens=4)
    for _ in range(3):
        finished(say(page, "Hi"))
    page.locator("[name=seed]").focus()
    header = page.locator("header").bounding_box()["height"]
    for _ in range(18):
        page.keyboard.press("Shift+Tab")
        assert page.locator(":focus").bounding_box()["y"] >= header


def test_a_full_context_is_not_blamed_on_max_tokens(visit, serve):
    choose(page := visit(serve("-c", 128)), max_tokens=4)
    expect(say(page, "Hi")).to_contain_text("raise Max tokens")
    page.locator("[name=max_tokens]").fill("500")
    expect(say(page, "Hi")).to_contain_text("no room for more; start a new chat")


def test_mistakes_are_not_sent(visit, tiny):
    choose(page := visit(tiny), max_tokens=-5)
    say(page, "   ")
    assert not page.locator(".turn").count()
    expect(say(page, "Hi")).to_contain_text("Not sent: Max tokens, under Settings, must be a whole")


def test_infill_outlasts_a_reload_and_explains_an_empty_middle(visit, starter):
    page = visit(starter)
    page.get_by_role("tab", name="Infill").click()
    page.get_by_label("After the hole").fill(" 4, 5, 6")
    page.reload()
    page.get_by_role("button", name="Fill in").click()
    expect(page.locator("#filled")).to_contain_text("nothing is missing")
    expect(page.locator("#filled .answer")).to_have_css("font-family", MONOSPACE)


def test_a_long_prefill_shows_its_progress(visit, starter):
    choose(page := visit(starter), max_tokens=1)
    reply = say(page, "The keeper wrote in his log. " * 200)
    expect(reply.locator(".state")).to_have_text(re.compile(r"prompt: [\d,]+ of 1,\d+ tokens"))
    finished(reply)


def test_status_gives_the_present_speed_and_a_scale(visit, tiny):
    page = visit(tiny)
    page.get_by_role("tab", name="Status").click()
    expect(page.locator("#history span")).to_have_count(4)
    expect(page.locator("#throughput")).to_have_text(re.compile(r"in the last [1-6] s"))
    expect(page.locator("#history-scale")).to_contain_text("up to 1 token a second")


def test_a_reload_cancels_the_reply_and_a_restart_of_the_engine_is_told(visit, serve):
    server = serve()
    choose(page := visit(server), preset="exact", max_tokens=1900)
    expect(say(page, "Hi").locator(".answer .guess").first).to_be_visible()
    page.reload()
    server.assert_all_released()
    expect((reply := say(page, "Hi")).locator(".answer .guess").first).to_be_visible()
    server.engine.kill()
    expect(reply.locator(".state")).to_contain_text("Failed")
    wait_until(lambda: "denoised_engine_restarts_total 1" in server.http.get("/metrics").text)
    wait_until(lambda: server.http.get("/health").is_success)
    choose(page, max_tokens=2)
    finished(say(page, "Hi"))


def test_it_works_under_a_prefix(visit, serve, toy_file):
    server = serve("--api-prefix", "/llm", model=toy_file)
    page = visit(server)
    page.goto(f"{server.url}/llm")
    paths = set()
    page.on("request", lambda sent: paths.add(sent.url.removeprefix(server.url)))
    finished(reply := say(page, "Hi"))
    expect(reply.locator(".markdown")).to_have_text("Hello there!")
    assert all(path.startswith("/llm/") for path in paths)
