"""Token healing, with a model that tosses a coin at each position."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from denoised.decoding.block.parameters import BlockParameters
from denoised.decoding.decoder import Setup
from denoised.decoding.masked.parameters import MaskedParameters
from denoised.decoding.speculative.parameters import SpeculativeParameters
from denoised.decoding.task import Healing, Traits
from denoised.engine.decoders import Decoders
from harness.tasks import decode, generate_task, method_for

KEPT, LONGER = 4, 5
TRAITS = Traits(vocabulary_size=8, end_tokens=frozenset({0}), mask_token=1, step_rows=96)
HEALING = Healing(tokens=np.array([KEPT], np.int32), text=b"a", longer=(np.array([LONGER]),))
SAMPLERS = [
    MaskedParameters(temperature=1),
    BlockParameters(temperature=1),
    SpeculativeParameters(temperature=1),
]


def written(task):
    def coin(segment):
        row = np.where(np.isin(np.arange(8), [KEPT, LONGER]), 0, -50).astype(np.float32)
        return np.tile(row, (len(segment.outputs), 1))

    decoder = Decoders(method_for(task.parameters)).new(task, Setup())
    decode(decoder, coin)
    return decoder.reply.tokens


def task_for(parameters, seed, prompt=(2, 3)):
    prompt = np.array(prompt, np.int32)
    return generate_task(
        prompt=prompt, max_tokens=6, seed=seed, parameters=parameters, traits=TRAITS
    )


@pytest.mark.parametrize("parameters", SAMPLERS)
def test_a_kept_boundary_gives_the_unhealed_reply_and_a_longer_token_counts(parameters):
    firsts = set()
    for seed in range(12):
        first, *rest = written(replace(task_for(parameters, seed), healing=HEALING))
        firsts.add(first)
        if first == KEPT:
            assert rest == written(task_for(parameters, seed, prompt=(2, 3, KEPT)))
        else:
            assert len(rest) == 5
    assert firsts == {KEPT, LONGER}


def test_the_boundarys_draw_says_nothing_of_the_next():
    tasks = (replace(task_for(SAMPLERS[2], seed), healing=HEALING) for seed in range(80))
    pairs = Counter(tuple(written(task)[:2]) for task in tasks)
    assert len(pairs) == 4 and min(pairs.values()) > 8
