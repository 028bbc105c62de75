"""The prompt cache on a real canvas model, against encoding afresh."""

import numpy as np
import pytest

from denoised.engine.core.prompt_cache import PromptCache, block_names
from denoised.steps import Attention, Segment
from scripts.support.backends import loaded, logits_of, some_tokens
from tests.support.recorded import RANDOM_CANVAS


@pytest.fixture
def model():
    with loaded(RANDOM_CANVAS, tokens=1024, step_rows=40) as pair:
        yield pair


def encode(model, cache, tokens, owner=""):
    """Returns how many tokens were cached, and the logits of a canvas after them all."""
    (backend, context), prompt, none = model, block_names(owner, tokens), np.empty(0, np.int32)
    context.clear()
    cached = cache.restore(prompt, context)
    for start in range(cached, len(tokens), 40):
        chunk = tokens[start : start + 40]
        backend.run([(context, Segment(chunk, start, start + len(chunk), Attention.CAUSAL, none))])
        cache.keep(prompt, context, start + len(chunk))
    every = np.arange(8, dtype=np.int32)
    canvas = Segment(every, len(tokens), len(tokens) + 8, Attention.CANVAS, every)
    return cached, logits_of(backend, context, canvas)


def roomy():
    cache = PromptCache()
    cache.limit_to(1 << 30)
    return cache


@pytest.mark.parametrize("shared", [5, 40, 260, 595, 600])
def test_any_shared_start_gives_the_logits_of_a_fresh_encoding(model, shared):
    """The first prompt goes twice round the sliding layers' rings."""
    cache, first = roomy(), some_tokens(600, 288)
    second = np.concatenate([first[:shared], some_tokens(3, 288, seed=2)])
    encode(model, cache, first)
    cached, logits = encode(model, cache, second)
    assert cached == shared // 16 * 16
    assert np.abs(logits - encode(model, PromptCache(), second)[1]).max() < 0.03


def test_the_least_recently_used_goes_first_and_from_its_end(model):
    cache, (old, other, new) = roomy(), (some_tokens(64, 288, seed) for seed in range(3))
    for tokens in (old, other, old):
        encode(model, cache, tokens)
    cache.limit_to(limit := cache.size * 10 // 8)
    encode(model, cache, new)
    assert cache.size == limit
    assert [cache.restore(block_names("", t), model[1]) for t in (old, other, new)] == [64, 32, 64]


def test_a_prompt_beyond_the_limit_keeps_its_start(model):
    cache, tokens = roomy(), some_tokens(200, 288)
    encode(model, cache, tokens[:48])
    cache.limit_to(cache.size)
    assert [encode(model, cache, tokens)[0] for _ in range(2)] == [48, 48]
