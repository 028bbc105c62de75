import pytest

from tests.server.test_metrics import samples
from tests.support.recorded import RANDOM_CANVAS

LONG = "The quick brown fox jumps over the lazy dog. " * 3
QUICK = "--canvas-steps", 1, "-n", 4, "--seed", 1


def cached(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_the_next_turn_encodes_only_what_is_new(serve, toy_file):
    server, chat = serve(*QUICK, model=toy_file), [{"role": "user", "content": LONG}]
    first = server.chat(messages=chat)
    chat += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Hi"}]
    second, plain = server.chat(messages=chat), server.chat(messages=chat, cache_prompt=False)
    assert cached(first) == cached(plain) == 0
    assert 0 < first.json()["usage"]["prompt_tokens"] - cached(second) < 32
    assert second.json()["choices"] == plain.json()["choices"]
    assert server.closing_record(second)["cached_tokens"] == cached(second)
    assert samples(server)["denoised_cached_tokens_total",] == cached(second)
    memory = server.memory()
    assert 0 < memory["prompt_cache_bytes"] == memory["devices"][0]["cache_bytes"]
    usage = server.sdk.responses.create(model="any", input=LONG).usage
    assert usage.input_tokens_details.cached_tokens >= cached(second)


def test_keys_share_nothing_even_under_one_label(serve, tmp_path):
    (tmp_path / "keys").write_text("one team\ntwo team\n")
    server = serve(*QUICK, "--api-key-file", tmp_path / "keys", model=RANDOM_CANVAS)
    replies = [
        server.http.post("/v1/completions", json={"prompt": LONG}, headers={"x-api-key": key})
        for key in ("one", "two", "one")
    ]
    assert [cached(each) > 0 for each in replies] == [False, False, True]
    assert "key_digest" not in server.closing_record(replies[0])


@pytest.mark.parametrize("flags", [("--cache-ram", 0), ("--no-cache-prompt",)])
def test_it_can_be_turned_off(serve, flags):
    server = serve(*QUICK, *flags, model=RANDOM_CANVAS)
    assert [cached(server.complete(LONG)) for _ in range(2)] == [0, 0]
    assert server.memory()["prompt_cache_bytes"] == 0


def test_it_gives_way_to_a_request_that_needs_its_room(serve):
    server = serve(
        *QUICK, "--context-pool-size", 0, "--memory-safety-margin-mb", 0,
        "--model-memory-mb", 1, "--memory-limit-mb", 3, "--bytes-per-token", 4096,
        model=RANDOM_CANVAS,
    )  # fmt: skip
    server.complete(LONG, n_ctx=256).raise_for_status()
    assert server.memory()["prompt_cache_bytes"] > 0
    greedy = server.complete("Hi", n_ctx=512).raise_for_status()
    assert server.closing_record(greedy)["waited_for"] == []
    assert server.memory()["prompt_cache_bytes"] == 0
