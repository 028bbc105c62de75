"""The prompt cache on a real canvas model, against encoding afresh."""

import numpy as np
import pytest

from denoised.decoding.canvas.parameters import CanvasParameters
from denoised.decoding.prompt import Prompt
from denoised.decoding.task import Traits
from denoised.engine.core.cache_key import CacheKey
from denoised.engine.core.prompt_cache import PromptCache
from denoised.engine.messages import Cancel
from denoised.runtime.kv_cache import KVCache
from denoised.runtime.placement import Placement
from denoised.steps.segment import Attention, Segment
from harness.backends import loaded, logits_of, some_tokens
from harness.tasks import generate_task, method_for, new_loop, starting
from tests.support.recorded import RANDOM_CANVAS


@pytest.fixture
def model():
    with loaded(RANDOM_CANVAS, tokens=1024, step_rows=40) as pair:
        yield pair


def encode(model, cache, tokens, owner=""):
    """Returns how many tokens were cached, and the logits of a canvas after them all."""
    (backend, context), prompt, none = (
        model,
        CacheKey.of_prompt(Prompt(tokens), owner),
        np.empty(0, np.int32),
    )
    cache.leave(context, stays=False)  # so that only the copies on the host count
    context.clear()
    cached = cache.restore(prompt, context)
    for start in range(cached, len(tokens), 40):
        chunk = tokens[start : start + 40]
        backend.run(
            [
                (
                    context,
                    Segment(
                        tokens=chunk,
                        start=start,
                        kv_length=start + len(chunk),
                        attention=Attention.CAUSAL,
                        outputs=none,
                    ),
                )
            ]
        )
        cache.keep(prompt, context, tokens[: start + len(chunk)])
    every = np.arange(8, dtype=np.int32)
    canvas = Segment(
        tokens=every,
        start=len(tokens),
        kv_length=len(tokens) + 8,
        attention=Attention.CANVAS,
        outputs=every,
    )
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
    assert [
        cache.restore(CacheKey.of_prompt(Prompt(t), ""), model[1]) for t in (old, other, new)
    ] == [64, 32, 64]


def test_a_prompt_beyond_the_limit_keeps_its_start(model):
    cache, tokens = roomy(), some_tokens(200, 288)
    encode(model, cache, tokens[:48])
    cache.limit_to(cache.size)
    assert [encode(model, cache, tokens)[0] for _ in range(2)] == [48, 48]


class Engine:
    """A loop with two warm contexts, which notes each copy between the host and a context."""

    def __init__(self, backend, monkeypatch):
        self.news, self.copies = [], []
        self.loop = new_loop(
            backend, method_for(CanvasParameters()), self.news.append, contexts=2, tokens=1024
        )
        for name in ("export", "restore"):
            monkeypatch.setattr(KVCache, name, self._noted(name, getattr(KVCache, name)))

    def _noted(self, name, plain):
        return lambda *given: self.copies.append((name, given[1])) or plain(*given)

    def start(self, prompt, limit=8, owner="", room=1 << 30, warm=True, job=0):
        traits = Traits(vocabulary_size=288, end_tokens=frozenset(), step_rows=40)
        task = generate_task(
            prompt=prompt,
            max_tokens=limit,
            seed=0,
            parameters=CanvasParameters(canvas_length=32, canvas_steps=1),
            traits=traits,
            top_logprobs=0,
            cache_owner=owner,
        )
        self.news.clear()
        self.copies.clear()
        self.loop.handle(starting(job, task, 1024, warm=warm, cache_room=room))
        return self.news[0].cached_tokens

    def reply(self, prompt, **options):
        """Returns the cached tokens, and the log-probability of each token of the reply."""
        cached = self.start(prompt, **options)
        while self.loop.busy:
            self.loop.step()
        return cached, np.array([each.logprob for news in self.news for _, each in news.tokens])

    def idle(self):
        while self.loop.cache.has_backlog:
            self.loop.cache.copy_some()

    def assert_continues(self, prompt, cached, uploads, **options):
        count, found = self.reply(prompt, **options)
        assert (count, [w for name, w in self.copies if name == "restore"]) == (cached, uploads)
        assert np.median(np.abs(found - self.reply(prompt, owner=None, warm=False)[1])) < 0.01


@pytest.fixture
def as_on_gpu(monkeypatch):
    monkeypatch.setattr(Placement, "all_on_gpus", True)
    with loaded(RANDOM_CANVAS, tokens=1024, step_rows=40, cpu_kernels="ggml") as (backend, context):
        engine = Engine(backend, monkeypatch)
        engine.window = max(context.layout.windows)
        yield engine


def next_turn(prompt):
    return np.concatenate([prompt[:-3], some_tokens(30, 288, seed=9)])


def test_each_chats_next_turn_finds_its_own_context_and_copies_nothing(as_on_gpu):
    chats = [some_tokens(400, 288, seed) for seed in (1, 2)]
    for chat in chats:
        as_on_gpu.reply(chat, room=0)
    for chat in chats:
        as_on_gpu.assert_continues(next_turn(chat), 384, [], room=0)
    assert as_on_gpu.reply(chats[0], owner="another", room=0)[0] == 0


def test_a_ring_that_the_reply_overwrote_is_uploaded_alone_or_computed_again(as_on_gpu):
    for seed, room, cached, uploads in (1, 0, 0, []), (2, 1 << 30, 384, [as_on_gpu.window]):
        as_on_gpu.start(chat := some_tokens(400, 288, seed), limit=320, room=room)
        while as_on_gpu.loop.busy:
            as_on_gpu.loop.step()
            as_on_gpu.idle()
        as_on_gpu.assert_continues(next_turn(chat), cached, uploads, room=room)


def test_nothing_is_copied_in_a_prefill_and_the_copy_outlives_its_context(as_on_gpu):
    as_on_gpu.start(chat := some_tokens(400, 288))
    for _ in range(9):
        as_on_gpu.loop.step()
    assert not as_on_gpu.copies
    while as_on_gpu.loop.busy:
        as_on_gpu.loop.step()
    as_on_gpu.idle()
    for seed in (2, 3):
        as_on_gpu.reply(some_tokens(50, 288, seed))
    as_on_gpu.assert_continues(next_turn(chat), 384, [0, as_on_gpu.window])


def test_a_fresh_contexts_prompt_is_copied_to_the_host_before_it_is_freed(as_on_gpu):
    as_on_gpu.reply(chat := some_tokens(400, 288), warm=False)
    as_on_gpu.assert_continues(next_turn(chat), 384, [0, as_on_gpu.window])


@pytest.mark.parametrize(("steps", "cached"), [(2, 0), (3, 80)])
def test_a_cancelled_prompt_stays_only_once_its_logits_were_finite(as_on_gpu, steps, cached):
    as_on_gpu.start(chat := some_tokens(80, 288), limit=64, room=0)
    for _ in range(steps):
        as_on_gpu.loop.step()
    as_on_gpu.loop.handle(Cancel(0))
    assert as_on_gpu.reply(chat, room=0)[0] == cached


@pytest.mark.parametrize("warm", [True, False])
def test_agents_that_keep_a_gpu_busy_all_find_their_prompts_in_the_next_turn(as_on_gpu, warm):
    """The replies overwrite the sliding layers, and the engine has no time to spare for copies."""
    loop = as_on_gpu.loop
    loop.cache.count_step = lambda seconds: None
    chats = [some_tokens(400, 288, seed) for seed in (1, 2, 3)]
    as_on_gpu.start(chats[0], limit=600, warm=False, job=9)
    for chat in chats[1:]:
        for job, prompt in enumerate([chat, some_tokens(50, 288, seed=len(as_on_gpu.news))]):
            as_on_gpu.start(prompt, limit=64, warm=warm, job=job)
        while not any(report.finish for report in as_on_gpu.news if report.job == 0):
            loop.step()
    while loop.busy:
        loop.step()
    assert [as_on_gpu.reply(next_turn(chat))[0] for chat in chats] == [384] * 3


def test_when_room_is_short_sliding_layers_keep_only_the_ends_of_prompts(model):
    cache = roomy()
    chats = [some_tokens(640, 288, seed) for seed in range(3)]
    encode(model, cache, chats[0])
    cache.limit_to(cache.size * 5 // 2)
    for chat in chats[1:]:
        encode(model, cache, chat)
    keys = [CacheKey.of_prompt(Prompt(next_turn(chat)), "") for chat in chats]
    assert [cache.restore(key, model[1]) for key in keys] == [624] * 3
