"""A new method gets chunked prefill and the prompt cache, with no edit elsewhere."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from denoised.decoding.prefill import prefill
from denoised.decoding.prompt import Prompt
from denoised.models.description import FAMILIES
from denoised.steps.arrays import every_row
from denoised.steps.segment import Attention, Segment
from harness.backends import loaded, logits_of, some_tokens
from tests.decoding.block_causal import block_causal

ROOT = Path(__file__).parents[2]


def test_prefill_is_block_causal_however_it_is_chunked(tiny_file, monkeypatch):
    monkeypatch.setitem(
        FAMILIES, "llada", replace(FAMILIES["llada"], method=block_causal(block_length=8))
    )
    prompt, every = some_tokens(48), every_row(8)

    def next_block(steps):
        with loaded(tiny_file, step_rows=48) as (backend, context):
            for segment in steps:
                backend.run([(context, segment)])
            return logits_of(
                backend,
                context,
                Segment(
                    tokens=every, start=48, kv_length=56, attention=Attention.CANVAS, outputs=every
                ),
            )

    # A block at a time, each seeing itself and all before it, is what block-causal means.
    plain = next_block(
        Segment(
            tokens=prompt[at : at + 8],
            start=at,
            kv_length=at + 8,
            attention=Attention.CANVAS,
            outputs=every[:0],
        )
        for at in range(0, 48, 8)
    )
    assert [len(segment.tokens) for segment in prefill(Prompt(prompt), 0, 20, 8)] == [16, 16, 16]
    for chunk in (20, 48):
        assert np.abs(next_block(prefill(Prompt(prompt), 0, chunk, 8)) - plain).max() < 0.02
    assert np.abs(next_block(prefill(Prompt(prompt), 0, 48)) - plain).max() > 0.1


@pytest.fixture
def server(serve):
    command = [sys.executable, "-m", "tests.decoding.block_causal"]
    return serve(
        "-ub", 64, command=command, env={"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    )


def test_the_server_prefills_and_caches_for_it(server):
    def ask(prompt, **fields):
        response = server.complete(prompt.tolist(), max_tokens=64, **fields).raise_for_status()
        return response.json()["choices"][0]["text"], server.closing_record(response)

    first, other = some_tokens(200), some_tokens(200)
    other[112:] = some_tokens(88, seed=2)  # they part in the middle of a causal block
    (text, record), (again, cached) = ask(first), ask(first)
    assert (record["output_tokens"], record["steps"]) == (64, 3)
    assert record["timing_s"]["encoding"] > 0
    assert (record["cached_tokens"], cached["cached_tokens"], again) == (0, 192, text)
    text, record = ask(other)
    assert (record["cached_tokens"], text) == (96, ask(other, cache_prompt=False)[0])
    assert ask(first, block_length=16)[1]["cached_tokens"] == 0
    assert server.complete(suffix="x").json()["error"]["param"] == "suffix"
