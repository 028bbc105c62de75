"""The starter on our attention, through the real SDK: long prompts, and replies that repeat."""

import pydoc_data.topics

import pytest

from denoised.runtime import kernels

pytestmark = pytest.mark.skipif(not kernels.available(), reason="our kernels need x86-64")

MANUAL = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
COPIED = "They are highly intelligent and can learn new skills and agility, from their owners."
SCHEMA = {"properties": {"animal": {"type": "string"}, "habits": {"type": "string"}}}
SCHEMA["type"] = "object"
SCHEMA["required"] = list(SCHEMA["properties"])


def ask(server, text, **fields):
    messages = [{"role": "user", "content": text}]
    return server.sdk.chat.completions.create(model="any", messages=messages, **fields)


def manual(server, tokens):
    """The start of Python's language reference."""
    found = server.http.post("/tokenize", json={"content": MANUAL[: 8 * tokens]}).json()["tokens"]
    return server.http.post("/detokenize", json={"tokens": found[:tokens]}).json()["content"]


# The longer prompt takes a minute of CPU time to prefill.
@pytest.mark.parametrize("tokens", [1024, pytest.param(8000, marks=pytest.mark.slow)])
def test_it_answers_after_a_long_prompt_and_the_next_turn_finds_it_cached(starter, tokens):
    text = f"{manual(starter, tokens)}\n\nWhat is the capital of France?"
    first, again = (ask(starter, text, max_tokens=24, logprobs=True) for _ in range(2))
    assert "with our avx" in starter.log
    assert first.usage.prompt_tokens > tokens and "Paris" in first.choices[0].message.content
    assert again.usage.prompt_tokens_details.cached_tokens >= tokens
    assert again.choices == first.choices


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"temperature": 0.9},
        {"temperature": 0.9, "top_p": 0.9, "frequency_penalty": 0.2},
        {
            "temperature": 0.5,
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": SCHEMA},
            },
        },
    ],
    ids=["greedy", "tempered", "with a penalty", "under a schema"],
)
def test_a_seeded_reply_and_its_logprobs_never_change(starter, threads, fields):
    text = f"{manual(starter, 520)}\n\nPlease repeat: {COPIED}"

    def reply(**extra):
        options = {"seed": 3, "max_tokens": 24, "logprobs": True, "top_logprobs": 3}
        return ask(starter, text, **options, **fields, extra_body=extra)

    cold = reply(cache_prompt=False, draft_length=0)
    others = [reply(), warm := reply(draft_length=0), drafted := reply(draft_length=7)]
    others += threads.map(lambda length: reply(draft_length=length), [None, 3, 0])
    assert warm.usage.prompt_tokens_details.cached_tokens > 512
    assert drafted.usage.steps != cold.usage.steps
    assert all(other.choices == cold.choices for other in others)
