"""The thinking budget, on the trained toy and a real back end."""

from dataclasses import replace

import numpy as np
import pytest

from denoised.chat.parser import ParseOptions
from denoised.chat.prompts import Chat
from denoised.decoding.decoder import Setup
from denoised.engine.decoders import Decoders, ThinkingBudget
from denoised.models.description import describe
from denoised.serving.model import Model
from denoised.settings import Settings
from harness.backends import loaded
from harness.cases import CASES
from harness.tasks import decode, generate_task, method_for


@pytest.fixture(scope="module")
def run(toy_file):
    model = Model(description := describe(toy_file), Settings(reasoning="on"))
    prompt = model.encode(
        Chat(messages=CASES["thinking"]["request"]["messages"], tools=[], variables={}), 999
    ).tokens
    method, traits = description.method(Settings()).parameters, replace(model.traits, step_rows=32)

    def run(budget, written=()):
        task = generate_task(
            prompt=np.int32([*prompt, *written]),
            max_tokens=64,
            seed=1,
            parameters=method,
            traits=traits,
            top_logprobs=1,
        )
        thinking = budget and ThinkingBudget(
            tokens=budget, message=" Stop.", parsing=ParseOptions(), answer_grammar=None
        )
        decoder = Decoders(method_for(method), model.text_tools()).new(task, Setup(), thinking)
        with loaded(toy_file) as (backend, context):
            segments = decode(decoder, lambda segment: backend.run([(context, segment)])[0])
        return decoder.reply, segments

    run.ending = model.tokenizer.encode(" Stop.<channel|>", add_bos=False)
    return run


def test_a_budget_that_is_not_reached_changes_nothing(run):
    (plain, its_steps), (found, steps) = run(None), run(1000)
    assert (found.finish, found.blocks, len(steps)) == ("stop", plain.blocks, len(its_steps))
    assert found.take_new() == plain.take_new()


def test_after_a_cut_nothing_is_prefilled_twice_and_the_answer_is_a_fresh_requests(run):
    reply, segments = run(3)
    forced = [position for position, (_, logprobs) in enumerate(reply.take_new()) if not logprobs]
    assert [reply.tokens[position] for position in forced] == run.ending
    prefilled = np.concatenate([each.positions for each in segments if each.is_prefill])
    assert prefilled.tolist() == list(range(len(prefilled)))
    thought, answer = np.split(reply.tokens, [forced[-1] + 1])
    assert len(answer) and answer.tolist() == run(None, thought)[0].tokens
