"""The page, in Chromium, against real servers."""

import json
import re
import subprocess
import threading
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from harness.cases import CASES
from harness.server import environment
from tests.support.hub import hub_environment, stand_in_hub
from tests.support.page import choose, finished, say

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)><b>it's</b>"


def test_a_chat_by_keyboard_alone_keeps_its_turns(visit, toy):
    page = visit(toy)
    expect(page.locator("#model")).to_have_text("toy-canvas")
    for question, answer in (("Hi", "Hello there!"), ("Name a fruit.", "Plum.")):
        page.keyboard.type(f"{question}\n")
        assert finished(page.locator(".reply").last) == answer
    page.get_by_role("tab", name="Chat").focus()
    page.keyboard.press("ArrowLeft")
    expect(page.get_by_role("tabpanel", name="Status")).to_be_visible()


def test_it_works_behind_a_proxy_that_rewrites_the_host(browser, toy):
    origins = set()

    def proxy(route):
        request = route.request
        headers = {name: value for name, value in request.all_headers().items() if name != "host"}
        origins.add(headers.get("origin"))
        path = request.url.removeprefix("http://llm.example")
        reply = toy.http.request(request.method, path, headers=headers, content=request.post_data)
        kind = reply.headers["content-type"]
        route.fulfill(status=reply.status_code, content_type=kind, body=reply.content)

    with browser.new_context() as context:
        context.route("**", proxy)  # so nothing leaves the browser
        (page := context.new_page()).goto("http://llm.example/")
        expect(page.locator("#model")).to_have_text("toy-canvas")
        assert finished(say(page, "Hi")) == "Hello there!"
    assert "http://llm.example" in origins


def test_the_scrubber_shows_guesses_that_look_different(visit, tiny):
    choose(page := visit(tiny), max_tokens=40, preset="fast")
    final = finished(reply := say(page, "Hi"))
    expect(reply.locator(".state")).to_contain_text("40 tokens")
    assert not reply.locator(".guess").count()
    reply.get_by_role("slider").press("Home")
    expect(reply.locator(".step")).to_contain_text("Step")
    expect(reply.locator(".guess").first).to_have_css("text-decoration-style", "dotted")
    reply.get_by_role("button", name="Replay").click()
    expect(reply.locator(".step")).to_have_text("Final")
    assert reply.locator(".answer").text_content() == final


def test_thinking_is_folded_away(visit, toy):
    choose(page := visit(toy), reasoning_effort="on")
    reply = say(page, "What is 3 times 4?")
    assert finished(reply) == "It is 12."
    thought = reply.get_by_text(CASES["thinking"]["expect"]["reasoning_content"])
    expect(thought).to_be_hidden()
    reply.get_by_text("Thinking").click()
    expect(thought).to_be_visible()


def test_markup_stays_text_and_the_curl_command_runs(visit, serve):
    page = visit(serve("--alias", MARKUP), permissions=["clipboard-read", "clipboard-write"])
    page.locator("#schema-box summary").click()
    page.locator("#schema").fill("{")
    expect(say(page, MARKUP)).to_contain_text("the schema is not JSON")
    page.locator("#schema").fill(json.dumps({"const": MARKUP}))
    reply = say(page, MARKUP)
    assert json.loads(finished(reply)) == MARKUP
    expect(page.locator("#model")).to_have_text(MARKUP)
    assert not page.locator("img, b").count()
    reply.get_by_role("button", name="Copy as curl").click()
    command = page.evaluate("navigator.clipboard.readText()")
    told = subprocess.run(["sh", "-c", command], capture_output=True, env=environment()).stdout
    assert json.loads(json.loads(told)["choices"][0]["message"]["content"]) == MARKUP


def test_infill_shows_the_middle_between_its_sides(visit, starter):
    page = visit(starter)
    page.get_by_role("tab", name="Infill").click()
    page.get_by_role("button", name="Fill in").click()
    assert finished(page.locator("#filled")) == "1, 2, 3, 4, 5, 6, 7, 8, 9, 10"


def test_the_status_tells_a_paused_request_from_a_running_one(visit, serve):
    """The memory holds the first contexts of two requests, and no more."""
    costs = "--model-memory-mb", 1, "--bytes-per-token", 4096, "--memory-limit-mb", 520
    server = serve(*costs, "--context-pool-size", 0, "-t", 1)
    page = visit(server)
    body = {"prompt": "Hello", "max_tokens": 600, "diffusion_steps": 20, "stream": True}
    with server.endless_request(n_ctx=1300, max_tokens=1200), ExitStack() as stack:
        stack.enter_context(server.http.stream("POST", "/v1/completions", json=body))
        server.wait_for_memory(paused_requests=1)
        stack.enter_context(server.engine_paused())
        page.get_by_role("tab", name="Status").click()
        expect(page.locator("#request-counts")).to_contain_text("1 running, 1 paused, 0 queued")
        rows = page.locator("#requests tbody tr")
        expect(rows).to_contain_text(["Running", "Paused, waits for memory"])


def test_queued_refused_stopped_and_failed_in_plain_words(visit, serve):
    server = serve("-np", 1, "--max-queue-requests", 1, "-t", 1)
    page, other = visit(server), visit(server)
    with server.endless_request(max_tokens=2000):
        expect(waiting := say(page, "Hi")).to_contain_text("Queued: 1 running, 1 waiting")
        expect(say(other, "Hi")).to_contain_text("Refused: the queue is full")
        expect(other.get_by_label("Message", exact=True)).to_have_value("Hi")
        other.get_by_role("tab", name="Status").click()
        expect(other.locator("#requests tbody tr")).to_contain_text(["Running", "Waits for"])
        expect(other.locator("#devices")).to_contain_text("Warm contexts")
        expect(other.locator("#context-counts")).to_have_text("Warm contexts in use: 1 of 1.")
        expect(other.locator("#throughput")).to_contain_text(re.compile(r"^(?!0\.0)[\d.]+ tokens"))
        page.get_by_role("button", name="Stop").click()
        expect(waiting).to_contain_text("Stopped")
        server.wait_for_memory(queued_requests=0)
    server.stop()
    expect(say(page, "Hi")).to_contain_text("Failed: the server cannot be reached")


def test_it_says_when_the_model_is_loading(visit, serve, tmp_path, tiny_file):
    gate = threading.Event()
    with stand_in_hub({"org/tiny": {"a.gguf": tiny_file.read_bytes()}}, gate) as (url, _):
        page = visit(
            serve("-hf", "org/tiny", model=None, env=hub_environment(url, tmp_path), wait=False)
        )
        expect(page.locator("#notice")).to_have_text("The model is still loading.")
        gate.set()
        expect(page.locator("#notice")).to_be_hidden()


def test_it_asks_for_a_key_and_never_shows_it(visit, serve, toy_file):
    page = visit(serve("--api-key", "sésame", model=toy_file))
    page.get_by_label("needs an API key").click()
    page.keyboard.type("wrong\n")
    expect(page.get_by_label("refused that API key")).to_be_focused()
    page.keyboard.type("sésame\n")
    expect(page.get_by_label("Message", exact=True)).to_be_focused()
    assert not page.locator(".turn").count()
    reply = say(page, "Hi")
    assert finished(reply) == "Hello there!"
    reply.get_by_role("button", name="Copy as curl").click()
    expect(reply.locator("pre")).to_contain_text("Bearer $API_KEY")


@pytest.mark.parametrize(
    ("scheme", "paper"), [("light", "rgb(255, 255, 255)"), ("dark", "rgb(21, 20, 26)")]
)
def test_nothing_overflows_a_phone(visit, toy, scheme, paper):
    page = visit(toy, viewport={"width": 320, "height": 640}, color_scheme=scheme)
    choose(page, max_tokens=16)
    finished(reply := say(page, "x" * 200))
    reply.get_by_role("button", name="Copy as curl").click()
    expect(page.locator("body")).to_have_css("background-color", paper)
    for name in ("Chat", "Infill", "Status"):
        page.get_by_role("tab", name=name).click()
        assert page.evaluate("document.documentElement.scrollWidth") <= 320
