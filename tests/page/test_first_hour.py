"""What a new user tries on the page, in Chromium: stopping, pasting, reloading, and a phone."""

import json
import re
import signal

import pytest
from playwright.sync_api import expect

from tests.support.page import choose, finished, say

pytestmark = pytest.mark.slow

PHONE = {"width": 360, "height": 640}
BIG = 2**53 + 1


def sent(page, text):
    """Says this, and returns the finished reply and the body that the page sent."""
    with page.expect_request("**/v1/chat/completions") as request:
        reply = say(page, text)
    finished(reply)
    return reply, request.value.post_data_json


def texts(body):
    return [message["content"] for message in body["messages"]]


def paste(page, schema):
    page.locator("#schema-box").evaluate("box => box.open = true")
    page.locator("#schema").fill(json.dumps(schema))


def slow_page(visit, tiny, **options):
    choose(page := visit(tiny, **options), preset="exact", max_tokens=1500)
    return page


def test_a_stopped_turn_is_sent_as_it_is_shown(visit, tiny):
    choose(page := visit(tiny), max_tokens=4)
    first = finished(say(page, "One"))
    page.locator("[name=max_tokens]").fill("1900")
    reply = say(page, "Two")
    expect(reply.locator(".answer > :nth-child(2):not(.guess):not(.given)")).to_be_visible()
    page.get_by_role("button", name="Stop").click()
    expect(reply.locator(".state")).to_have_text("Stopped.")
    assert not reply.locator(".guess").count()
    shown = reply.locator(".answer").text_content()
    page.locator("[name=max_tokens]").fill("1")
    assert texts(sent(page, "Go on")[1]) == ["One", first, "Two", shown, "Go on"]


def test_a_failed_turn_and_an_unfinished_thought_are_marked(visit, toy):
    choose(page := visit(toy), temperature=11)
    expect(failed := say(page, "Hi")).to_contain_text("Temperature, under Settings, must be a")
    expect(failed).to_contain_text("number from 0 to 10")
    expect(failed).to_contain_text("the model will not see it")
    page.locator("[name=temperature]").fill("")
    page.locator("[name=max_tokens]").fill("4")
    page.locator("[name=reasoning_effort]").select_option("on")
    thinking = say(page, "What is 3 times 4?")
    expect(thinking).to_contain_text("still thinking, so the model will see only your message")
    assert texts(sent(page, "Well?")[1]) == ["What is 3 times 4?", "Well?"]


def test_a_schema_is_enforced_as_it_was_pasted_or_refused(visit, tiny):
    page, schema = visit(tiny), {"const": 42}
    named = {"name": "n", "schema": schema}
    for pasted in (schema, named, {"type": "json_schema", "json_schema": named}):
        paste(page, pasted)
        assert finished(say(page, "Hi")) == "42"
    paste(page, {"const": BIG})  # if the page rounded it, the server would take it
    expect(say(page, "Hi")).to_contain_text("too large to be enforced exactly")
    paste(page, {"type": "array", "uniqueItems": True})
    expect(say(page, "Hi")).to_contain_text(re.compile("Refused: JSON schema: .*uniqueItems"))
    paste(page, {"name": "Ada", "age": 3})
    expect(say(page, "Hi")).to_contain_text("would allow any reply")


def test_a_reload_keeps_the_tab_and_the_settings_and_folded_panels_show_them(visit, tiny):
    choose(page := visit(tiny), max_tokens=1, seed=BIG)
    paste(page, {"type": "string"})
    page.get_by_role("tab", name="Infill").click()
    page.reload()
    expect(page.get_by_role("tabpanel", name="Infill")).to_be_visible()
    page.get_by_role("tab", name="Chat").click()
    expect(page.locator("#schema-box summary")).to_have_text("JSON schema on")
    expect(page.locator("#settings summary")).to_have_text(f"Settings Max tokens 1, Seed {BIG}")
    reply, body = sent(page, "Hi")
    assert body["seed"] == BIG
    expect(reply.locator(".state")).to_contain_text("· 1 token ·")


@pytest.mark.parametrize(("tab", "button"), [("Chat", "Send"), ("Infill", "Fill in")])
def test_only_a_deliberate_stop_stops(visit, tiny, tab, button):
    page = slow_page(visit, tiny)
    page.get_by_label("Message", exact=True).fill("Hi")
    page.get_by_role("tab", name=tab).click()
    with tiny.engine_paused():  # so that the reply is still waiting when we look
        page.get_by_role("button", name=button).dblclick()
        page.get_by_role("tab", name="Status").click()
        page.keyboard.press("Escape")
        page.get_by_role("tab", name=tab).click()
        expect(state := page.locator(".reply .state")).to_have_count(1)
        assert state.text_content() != "Stopped."
        page.keyboard.press("Escape")
        expect(state).to_have_text("Stopped.")


def test_status_never_shows_old_figures_as_live(visit, serve):
    page = visit(server := serve("-np", 4))
    page.get_by_role("tab", name="Status").click()
    expect(figures := page.locator("#figures")).to_be_visible()
    server.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("#notice")).to_have_text("The server is not answering.")
        expect(figures).to_be_hidden()
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect(figures).to_be_visible()
    with server.endless_request(max_tokens=2000, n=8):
        expect(page.locator("#request-counts")).to_contain_text("3 running")
        server.process.terminate()
        expect(page.locator("#notice")).to_have_text("The server is shutting down.")
        expect(page.locator("#request-counts")).to_be_visible()
    expect(page.locator("#stale")).to_contain_text("No figures have come since")
    expect(figures).to_be_hidden()


def test_the_key_form_takes_no_focus_and_the_watch_goes_on(visit, serve):
    page = visit(server := serve("--api-key", "k"))
    page.keyboard.type("Hel")
    expect(page.locator("#key-form")).to_be_visible()
    page.keyboard.type("lo")
    expect(page.get_by_label("Message", exact=True)).to_have_value("Hello")
    server.stop()
    expect(page.locator("#notice")).to_contain_text("cannot be reached")


def test_on_a_phone_the_reply_the_tabs_and_the_notice_stay_in_view(visit, serve):
    choose(page := visit(server := serve(), viewport=PHONE), max_tokens=150, preset="fast")
    page.locator("#schema-box summary").click()
    for _ in range(2):
        finished(reply := say(page, "Hi\n" * 12))
    server.stop()
    for part in (page.locator("#notice"), page.get_by_role("tablist"), reply.locator(".state")):
        expect(part).to_be_in_viewport(ratio=1)
    below_header = page.locator("header").bounding_box()["height"]
    assert reply.locator(".state").bounding_box()["y"] > below_header


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_least_sure_guess_can_be_read(visit, tiny, scheme):
    def luminance(colour):
        shares = map(float, re.fullmatch(r"color\(srgb (.+)\)", colour)[1].split())
        linear = (x / 12.92 if x <= 0.04045 else ((x + 0.055) / 1.055) ** 2.4 for x in shares)
        return sum(w * x for w, x in zip((0.2126, 0.7152, 0.0722), linear, strict=True)) + 0.05

    guess = visit(tiny, color_scheme=scheme).locator(".guess")
    for confidence in (0, 0.5, 1):
        guess.evaluate("(span, c) => span.style.setProperty('--confidence', c)", confidence)
        style = guess.evaluate("span => ({...getComputedStyle(span)})")
        dark, light = sorted(luminance(style[key]) for key in ("color", "backgroundColor"))
        assert light / dark >= 4.5 and style["opacity"] == "1"
