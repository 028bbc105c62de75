"""No request takes memory that nobody reserved, or keeps an ordinary one from its answer."""

import pytest

from harness import extremes
from harness.extremes import KNOWN
from harness.server import COMMAND, events_of, wait_until

EXPECTED = {
    "guidance over a long block": {200},
    "32 long choices with logprobs": {200},
    "64 long stop strings that nearly match": {200},
    "four chats of 4,095 messages": {499},
    "128 slow choices, twice": {499},
    "eight 29 MiB chats with an emoji": {400, 429},
}


def assert_unharmed(server):
    """Needs a server that was not forked, as a fork's resident memory is not a real one's."""
    server.assert_all_released()
    taken, allowed = extremes.taken_and_allowed_mib(server)
    assert taken <= allowed
    assert "Traceback" not in server.log


@pytest.mark.slow  # bodies of tens of megabytes, each on a new server
@pytest.mark.parametrize("name", KNOWN)
def test_a_known_extreme(tmp_path, name):
    with extremes.server_for(tmp_path, KNOWN[name].vocabulary, command=COMMAND) as server:
        assert extremes.beside_a_bystander(server, KNOWN[name]).statuses == EXPECTED.get(
            name, {400}
        )
        assert_unharmed(server)


@pytest.mark.slow  # fuzzing
def test_every_field_at_an_extreme(tmp_path):
    with extremes.server_for(tmp_path, 32_000, command=COMMAND) as server:
        for name, extreme in extremes.of_every_field(seed=0):
            assert extremes.beside_a_bystander(server, extreme).statuses <= {200, 400, 504}, name
        assert_unharmed(server)


@pytest.mark.slow  # its clients wait for seconds before they leave
def test_rendering_ends_with_its_client_and_has_a_limit(tmp_path):
    slow = KNOWN["four chats of 4,095 messages"]
    with extremes.server_for(tmp_path, 320, "--prompt-timeout", 0.5) as server:
        refused = server.http.post(slow.path, json=slow.fields())
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "messages")
        assert "--prompt-timeout" in refused.text
    with extremes.server_for(tmp_path, 320) as server:
        extremes.beside_a_bystander(server, slow)
        wait_until(lambda: len(server.records("request_error")) == 1 + slow.copies)
        assert {each["cause"] for each in server.records("request_error")[1:]} == {"cancelled"}


def test_a_reply_over_the_limit_fails_whole_and_passes_as_a_stream(serve):
    server = serve("--max-unsent-mb", 1)
    fields = {"n": 8, "logprobs": 20, "max_tokens": 500, "block_length": 10, "diffusion_steps": 50}
    refused = server.complete(**fields)
    assert (refused.status_code, "--max-unsent-mb" in refused.text) == (400, True)
    body = {"prompt": "Hello", "stream": True} | fields
    with server.http.stream("POST", "/v1/completions", json=body) as stream:
        assert sum(1 for _ in stream.iter_lines()) > 400
    assert server.closing_record(stream)["event"] == "generation_complete"
    server.assert_all_released()


def test_a_reply_that_is_written_in_pieces_equals_its_stream(tiny):
    fields = {
        "logprobs": 20,
        "max_tokens": 600,
        "block_length": 600,
        "diffusion_steps": 1,
        "seed": 1,
    }
    whole = tiny.complete(**fields)
    assert "content-length" not in whole.headers
    chunks = [each for each in events_of(tiny.complete(stream=True, **fields)) if each != "[DONE]"]
    parts = [chunk["choices"][0]["logprobs"] for chunk in chunks]
    for key, values in whole.json()["choices"][0]["logprobs"].items():
        assert values == [value for part in parts if part for value in part[key]]
