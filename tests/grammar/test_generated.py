"""Generated schemas, on real models that have never seen JSON."""

import json
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from denoised.chat.calls import ToolCall
from denoised.chat.parser import ParseOptions, ReplyParser
from denoised.chat.tagged import signature_of
from denoised.decoding.task import Penalties
from denoised.grammar.composing import compose
from denoised.grammar.constraints import Constraint, Constraints
from denoised.grammar.validating import first_breach
from denoised.models.description import describe
from denoised.serving.model import Model
from denoised.settings import Settings
from denoised.settings.decoding import DecodingOptions
from harness.backends import loaded
from harness.ggufs.tiny import CHATML, write_masked
from harness.tasks import decode, decoder_for, generate_task
from tests.support.fuzzing import with_examples
from tests.support.schemas import PARAMETERS, SCHEMAS, validate

LIMIT = 200
OPTIONS = st.builds(
    DecodingOptions,
    preset=st.sampled_from(["exact", "balanced", "fast"]),
    temperature=st.sampled_from([0, 1.5]),
    diffusion_steps=st.sampled_from([None, 40]),
    canvas_steps=st.integers(1, 3),
)


@contextmanager
def writer(path):
    model = Model(describe(path), Settings())
    matchers, words = model.text_tools().matchers, model.tokenizer
    # Without a nudge, a random model would seldom close a string.
    closing = words.encode('" ] }', add_bos=False)[::2] + words.encode('<|"|>', add_bos=False)[:1]
    closing += words.encode("\n</parameter>", add_bos=False) * model.syntax.calls.tagged
    nudge = Penalties(bias=dict.fromkeys([*closing, *model.traits.end_tokens], 9.0))

    def write(constraints, options, seed):
        """The pieces of a reply that ended with `stop`, else None."""
        grammar = compose(constraints, model.syntax, words.markers.tokens).starting()
        sampler = model.description.method(options).parameters
        prompt, traits = np.array([40, 41], np.int32), replace(model.traits, step_rows=32)
        task = generate_task(
            prompt=prompt,
            max_tokens=LIMIT,
            seed=seed,
            parameters=sampler,
            traits=traits,
            penalties=nudge,
        )
        decoder = decoder_for(task, matcher=matchers.matcher(grammar))
        decode(decoder, lambda rows: backend.run([(context, rows)])[0])
        if decoder.reply.finish == "length":
            assert len(decoder.reply.tokens) == LIMIT
            return None
        tools = {name: signature_of(each.value) for name, each in constraints.tools.items()}
        parsing = ParseOptions(calls="many", verbatim=True, tools=tools)
        parser = ReplyParser(words, model.syntax, parsing)
        return parser.feed(decoder.reply.tokens) + parser.finish()

    with loaded(path, threads=1) as (backend, context):
        yield write


@pytest.fixture(scope="module", params=["llada", "dream", "rnd1", "canvas"])
def write(request, tmp_path_factory, toy_file):
    """Only the second has tokens for the markers of a call. The third writes its calls in tags."""
    path = toy_file
    if request.param != "canvas":
        tags = "<function=" * (request.param == "rnd1")
        path = write_masked(
            tmp_path_factory.mktemp("model") / "m.gguf",
            request.param,
            keys={
                "tokenizer.chat_template": f"{CHATML}{{# tools <tool_call> {tags} </tool_call> #}}"
            },
            user_defined=["<tool_call>", "</tool_call>"] * (request.param == "dream"),
        )
    with writer(path) as function:
        yield function


@with_examples(quick=8, slow=30)
def test_an_answer_that_stops_is_valid(write, examples):
    stopped = []

    @settings(max_examples=examples)
    @given(SCHEMAS, OPTIONS, st.integers(0, 99))
    def check(schema, options, seed):
        if pieces := write(
            Constraints(
                answer=Constraint(kind="json", value=schema, param="", strict=True), tools={}
            ),
            options,
            seed,
        ):
            (answer,) = pieces
            validate(json.loads(answer.text), schema)
            assert first_breach(schema, answer.text) is None
        stopped.append(bool(pieces))

    check()
    assert np.mean(stopped) > 0.5


@with_examples(quick=8, slow=30)
def test_a_forced_call_that_stops_has_valid_arguments(write, examples):
    stopped = []

    @settings(max_examples=examples)
    @given(PARAMETERS, OPTIONS, st.integers(0, 99))
    def check(schema, options, seed):
        tools = {
            name: Constraint(kind="json", value=schema, param="", strict=True)
            for name in ("f", "f.g")
        }
        pieces = write(
            Constraints(answer=None, tools=tools, must_call=True, many_calls=seed < 20),
            options,
            seed,
        )
        for call in pieces or []:
            assert isinstance(call, ToolCall)
            validate(json.loads(call.arguments), schema)
        stopped.append(bool(pieces))

    check()
    assert np.mean(stopped) > 0.5
