"""Agents' histories, through each kind of chat template."""

import re
from functools import partial
from itertools import count, pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from denoised.api.dialects.chat import ChatPromptBody
from denoised.chat.conversation import NO_RESULT
from denoised.chat.markers import Markers
from denoised.chat.prompts import Renderer
from denoised.chat.syntax import GEMMA, syntax_of
from denoised.chat.template import NAMED_TEMPLATES, ChatTemplate
from denoised.errors import InvalidRequest
from harness.llama_source import llama_source
from tests.support.fuzzing import with_examples

TOY = Path(__file__).parents[2] / "harness" / "ggufs" / "toy_template.jinja"
GEMMA_TURNS, CHATML_TURNS = (
    ("<|turn>", "<turn|>", "model"),
    ("<|im_start|>", "<|im_end|>", "assistant"),
)
# It shows no system message and no calls, and its roles must alternate.
STRICT = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    "{% if m.role != 'tool' %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endif %}"
    "{% endfor %}<|im_start|>assistant\n"
)
KINDS = [
    "toy",
    "google-gemma-4-31B-it",
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "chatml",
    "strict",
]
TOOLS = [{"function": {"name": name}} for name in "fg"]


def renderer_for(kind):
    own = {"toy": TOY.read_text(), "strict": STRICT, **NAMED_TEMPLATES}
    source = own.get(kind) or (llama_source() / f"models/templates/{kind}.jinja").read_text()
    is_gemma = "<|turn>" in source
    syntax, turns = (GEMMA, GEMMA_TURNS) if is_gemma else (syntax_of(source), CHATML_TURNS)
    markers = Markers(dict(zip([*turns[:2], *syntax.markers], count())))
    renderer = Renderer(ChatTemplate(source), syntax, markers, {})

    def render(messages, **fields):
        body = {"messages": messages, "tools": TOOLS * renderer.has_tools} | fields
        return "".join(renderer.render(ChatPromptBody.model_validate(body).to_chat()))

    render.turns = turns
    return render


@pytest.fixture(scope="module", params=KINDS)
def render(request):
    return renderer_for(request.param)


@pytest.fixture(scope="module", params=KINDS[:2])
def gemma(request):
    return renderer_for(request.param)


def said(role, text, **fields):
    return {"role": role, "content": text, **fields}


def call(name="f", known_as="1", arguments="{}"):
    return {"id": known_as, "function": {"name": name, "arguments": arguments}}


def result(text, known_as="1"):
    return said("tool", text, tool_call_id=known_as)


@st.composite
def histories(draw):
    """Texts are numbered T0, T1 and so on, and the arguments of calls C0, C1."""
    texts, calls, ids = (f"T{i}." for i in count()), count(), st.sampled_from(["", "a", "b", "c"])
    messages = [said("system", next(texts))] * draw(st.booleans()) + [said("user", next(texts))]
    roles = st.sampled_from(["user", "developer", *["assistant", "tool"] * 3])
    for role in draw(st.lists(roles, max_size=9)):
        message = said(role, next(texts) if role != "assistant" or draw(st.booleans()) else "")
        if role == "tool":
            message["tool_call_id"] = draw(ids)
        elif role == "assistant":
            message["reasoning_content"] = draw(st.sampled_from(["", "Hm."]))
            message["tool_calls"] = [
                call(draw(st.sampled_from("fg")), each, f'{{"x": "C{next(calls)}."}}')
                for each in draw(st.lists(ids, max_size=2))
            ]
        messages.append(message)
    return messages


@with_examples(quick=30, slow=150)
def test_all_of_a_history_reaches_the_prompt_and_the_models_turn_is_open(render, examples):
    @settings(max_examples=examples)
    @given(histories(), st.booleans())
    def check(messages, thinking):
        prompt = render(messages, chat_template_kwargs={"enable_thinking": thinking})
        assert re.findall(r"T\d+\.", prompt) == [m["content"] for m in messages if m["content"]]
        assert sorted(re.findall(r"C\d+\.", prompt)) == sorted(re.findall(r"C\d+\.", str(messages)))
        opening, closing, model = render.turns
        markers = re.findall(f"{re.escape(opening)}|{re.escape(closing)}", prompt)
        assert markers[0] == markers[-1] == opening and all(a != b for a, b in pairwise(markers))
        assert not re.search(rf"{re.escape(closing)}\s*+(?!{re.escape(opening)})", prompt)
        assert prompt.rpartition(opening)[2].startswith(model)

    check()


def test_a_word_before_a_call_stays_before_it(gemma):
    asked = said("assistant", "One moment.", tool_calls=[call()], reasoning_content="Hm.")
    prompt = gemma([said("user", "Hi"), asked, result("noon")])
    assert prompt.index("One moment.") < prompt.index("call:f") < prompt.index("noon")
    assert prompt.endswith("<tool_response|>")


def test_calls_with_one_id_are_matched_in_order(gemma):
    asked = said("assistant", "", tool_calls=[call("f"), call("g")])
    prompt = gemma([said("user", "Hi"), asked, result("one"), result("two")])
    assert re.findall(r"response:(\w).*?(one|two)", prompt) == [("f", "one"), ("g", "two")]


def test_a_call_that_has_no_result_is_said_to_have_none(render):
    prompt = render(
        [said("user", "Hi"), said("assistant", "", tool_calls=[call()]), said("user", "Stop")]
    )
    assert prompt.index(NO_RESULT) < prompt.index("Stop")


@pytest.mark.parametrize("arguments", ["{'path': '/tm", "[1, 2", "17"])
def test_the_model_sees_broken_arguments_as_it_wrote_them(render, arguments):
    asked = said("assistant", "", tool_calls=[call(arguments=arguments)])
    assert arguments in render([said("user", "Hi"), asked, result("no")])


def test_parts_are_kept_apart(render):
    assert "7\n8" in render([said("user", [{"type": "text", "text": each} for each in "78"])])


def test_a_late_system_message_leaves_the_earlier_turns_alone(render):
    earlier = [said("system", "Be brief."), said("user", "Hi"), said("assistant", "Yo.")]
    before = render([*earlier, said("user", "Go on")]).partition("Yo.")[0]
    prompt = render([*earlier, said("system", "Now rhyme."), said("user", "Go on")])
    assert prompt.startswith(before) and "Now rhyme." in prompt


@pytest.mark.parametrize(
    "field", [{"continue_final_message": True}, {"add_generation_prompt": False}]
)
def test_a_last_assistant_message_is_continued(render, field):
    question, render = [said("user", "Hi")], partial(render, reasoning_effort="none")
    assert render([*question, said("assistant", "Well, ")], **field) == render(question) + "Well, "


def test_only_an_assistants_text_can_be_continued(render):
    with pytest.raises(InvalidRequest, match="continue_final_message"):
        render([said("user", "Hi")], continue_final_message=True)


def test_a_thought_is_opened_once_and_continued_or_closed(gemma):
    history = [said("user", "Hi"), said("assistant", "", tool_calls=[call()]), result("noon")]
    fields = {"reasoning_effort": "high", "continue_final_message": True}
    label = "<|channel>thought\n"  # only the toy's template opens the thought itself
    opened = gemma(history, reasoning_effort="high").removesuffix(label) + label
    for text, ending in (("", "Hm"), ("At", "Hm<channel|>At")):
        begun = said("assistant", text, reasoning_content="Hm")
        assert gemma([*history, begun], **fields) == opened + ending


def test_a_template_may_mark_the_assistants_text():
    assert ChatTemplate("a{% generation %}b{% endgeneration %}c").render([]) == "abc"
