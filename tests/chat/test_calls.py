"""Tool calls in both syntaxes, through the one parser."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from denoised.chat.calls import ToolCall, read_gemma_call, read_json_call
from denoised.chat.parser import ParseOptions, ReplyParser
from denoised.chat.pieces import Text, Thought
from denoised.chat.syntax import GEMMA, syntax_of
from denoised.chat.tagged import Signature, signature_of
from denoised.chat.tokenizer import Tokenizer
from denoised.runtime.vocabulary import Vocabulary
from harness.ggufs.tiny import write_masked
from tests.support.fuzzing import with_examples

Q = '<|"|>'
QWEN = syntax_of("<think> <tool_call>")
AWKWARD = ['"', "'", "\\", "{", "}", ",", ":", "\n", "é🎉", "a", "</tool_call>", "<tool_call|>"]
texts = st.lists(st.sampled_from(AWKWARD), max_size=4).map("".join)
keys = st.text("abc_ é", min_size=1, max_size=4).map(str.strip).filter(bool)
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)
calls = st.lists(st.dictionaries(keys, values, max_size=3), min_size=1, max_size=2)


@pytest.fixture(scope="module")
def words(toy_file):
    """It has Gemma's markers as tokens, and spells out Qwen's."""
    return Tokenizer(Vocabulary(toy_file, "gemma4"))


@pytest.fixture(scope="module")
def long_words(starter_file):
    """Its tokens reach across the edges of tags."""
    return Tokenizer(Vocabulary(starter_file, "llada"))


def gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma_value, value)) + "]"
    return Q + value + Q if isinstance(value, str) else json.dumps(value)


def written(syntax, arguments):
    if syntax is GEMMA:
        body = "".join(f"<|tool_call>call:f{gemma_value(each)}<tool_call|>" for each in arguments)
        return "<|channel>thought\nHm\n<channel|>So" + body
    tags = (json.dumps({"name": "f", "arguments": each}, ensure_ascii=False) for each in arguments)
    return "<think>\nHm\n</think>\n\nSo" + "".join(
        f"\n<tool_call>\n{t}\n</tool_call>" for t in tags
    )


def parse(words, syntax, *batches, cut_off=False, **parsing):
    parser = ReplyParser(words, syntax, ParseOptions(**{"calls": "many"} | parsing))
    pieces = [p for batch in batches for p in parser.feed(batch)] + parser.finish(cut_off=cut_off)
    thought, text = (
        "".join(p.text for p in pieces if isinstance(p, kind)) for kind in (Thought, Text)
    )
    return thought, text, [json.loads(p.arguments) for p in pieces if isinstance(p, ToolCall)]


@pytest.mark.parametrize("syntax", [GEMMA, QWEN], ids=["gemma", "qwen"])
@with_examples(quick=4, slow=30)
def test_a_reply_parses_the_same_wherever_it_is_split(words, long_words, syntax, examples):
    """Each half is tokenised alone, so the tokens' own edges move too."""

    @settings(max_examples=examples)
    @given(calls)
    def check(arguments):
        own = words if syntax is GEMMA else long_words
        parts = list(own.markers.split(written(syntax, arguments)))
        units = [u for p in parts for u in (p if isinstance(p, str) else [own.decode([p])])]
        for cut in range(len(units) + 1):
            halves = (own.encode("".join(h), add_bos=False) for h in (units[:cut], units[cut:]))
            assert parse(own, syntax, *halves) == ("Hm", "So", arguments)

    check()


@pytest.mark.parametrize("syntax", [GEMMA, QWEN], ids=["gemma", "qwen"])
@given(arguments=calls)
def test_any_arguments_come_back_as_they_were_written(words, syntax, arguments):
    tokens = words.encode(written(syntax, arguments), add_bos=False)
    assert parse(words, syntax, tokens) == ("Hm", "So", arguments)


@pytest.mark.parametrize("syntax", [GEMMA, QWEN], ids=["gemma", "qwen"])
def test_a_call_that_is_cut_off_leaves_no_trace(words, syntax):
    arguments = [{"a": [1, {"b": "x}"}]}, {"c": None}]
    tokens = words.encode(written(syntax, arguments), add_bos=False)
    start = next(n for n in range(len(tokens)) if parse(words, syntax, tokens[:n])[1] == "So")
    for end in range(start, len(tokens)):
        _, text, found = parse(words, syntax, tokens[:end], cut_off=True)
        assert text.rstrip() == "So"
        assert found in ([], arguments[:1])


@pytest.mark.parametrize(
    "body",
    [
        "call:f{a:}",
        "call:f{a:1",
        "call:f{a:1}}",
        "f{a:1}",
        "call:f[1]",
        "call:f{a:NaN}",
        "call:f{a:1 b:2}",
        "call:f{a:" + "[" * 3000 + "}",
    ],
)
def test_a_malformed_call_is_text_without_its_markers(words, body):
    tokens = words.encode(f"<|tool_call>{body}<tool_call|>", add_bos=False)
    assert parse(words, GEMMA, tokens) == ("", body, [])


@pytest.mark.parametrize(
    "body", ['{"name": 1}', "[]", '{"name": "f", "arguments": 3}', '{"name": "f"']
)
def test_a_malformed_json_call_is_text_too(words, body):
    tokens = words.encode(f"<tool_call>{body}</tool_call>", add_bos=False)
    assert parse(words, QWEN, tokens) == ("", body, [])


@pytest.mark.parametrize("number", ["1e999", "-2.5E+400", "9" * 400 + ".5", "7" * 5000], ids=len)
def test_a_number_that_python_cannot_hold_is_passed_on_as_written(number):
    expected = ToolCall("f", f'{{"a": [{number}, 1.5], "b": "{number}"}}')
    in_json = f'{{"name": "f", "arguments": {expected.arguments}}}'
    assert read_json_call(in_json, '"') == expected
    assert read_gemma_call(f"call:f{{a:[{number},1.50],b:{Q}{number}{Q}}}", Q) == expected
    assert read_json_call(f'{{"name": {number}}}', '"') is None


def test_a_call_whose_closing_marker_the_model_left_out_still_counts(words):
    tokens = words.encode(f"<|tool_call>call:f{{a:None,{Q}b{Q}: 2}}", add_bos=False)
    assert parse(words, GEMMA, tokens)[2] == [{"a": None, "b": 2}]


@pytest.mark.parametrize(
    ("slip", "meant"),
    [
        (f"{{to:Lima, Peru{Q}}}<tool_call|>", {"to": "Lima, Peru"}),
        (f"{{n:1,to:http://a.b{Q},m:{Q},{Q}}}<tool_call|>", {"n": 1, "to": "http://a.b", "m": ","}),
        (
            "{a:['x','it\\'s \"y\"'],b:True,c:False,}<tool_call|>",
            {"a": ["x", 'it\'s "y"'], "b": True, "c": False},
        ),
        ("{a:1}", {"a": 1}),
        (f"{{to:{Q}Lima}}<tool_call|>", None),
        (f"{{to:Lima,by:{Q}sea{Q}}}<tool_call|>", None),
    ],
)
@pytest.mark.parametrize("sound", [{"to": "Oslo"}, {"n": 2}])
def test_a_slip_is_mended_if_it_has_one_reading_and_never_spoils_a_later_call(
    words, slip, meant, sound
):
    text = f"<|tool_call>call:f{slip}<|tool_call>call:g{gemma_value(sound)}<tool_call|>"
    _, content, found = parse(words, GEMMA, words.encode(text, add_bos=False))
    assert found == [*filter(None, [meant]), sound]
    assert content == "" if meant else content.startswith("call:f") and "call:g" not in content


@pytest.mark.parametrize(
    ("slip", "meant"),
    [
        ("{'name': 'f', 'arguments': {'a': [True, None,],}}", [{"a": [True, None]}]),
        ('{"name": "f}', []),
    ],
)
def test_the_same_holds_in_json(words, slip, meant):
    text = f'<tool_call>{slip}</tool_call><tool_call>{{"name": "g", "arguments": {{"b": 1}}}}'
    assert parse(words, QWEN, words.encode(text + "</tool_call>", add_bos=False))[2] == [
        *meant,
        {"b": 1},
    ]


def test_llada22s_calls(tmp_path):
    syntax = syntax_of("<|tool_call_begin|>")
    path = write_masked(tmp_path / "m.gguf", user_defined=[m for m in syntax.markers if m != '"'])
    words, (begin, middle, end) = Tokenizer(Vocabulary(path, "llada")), syntax.calls.section
    calls = (
        f'<|tool_call_begin|>functions.a.b:{i}{middle}{{"n": {i}}}<|tool_call_end|>' for i in (0, 1)
    )
    parser = ReplyParser(words, syntax, ParseOptions(calls="many"))
    pieces = parser.feed(words.encode(f"So{begin}{''.join(calls)}{end}", add_bos=False))
    assert pieces + parser.finish() == [
        Text("So"),
        ToolCall("a.b", '{"n": 0}'),
        ToolCall("a.b", '{"n": 1}'),
    ]


@pytest.mark.parametrize(
    ("reply", "text", "found"),
    [
        ("<|tool_call>call:f(a:1)<tool_call|>", "", [{"a": 1}]),
        (f"<|tool_call>call:f(a={Q}x){Q}, b=[True])<tool_call|>", "", [{"a": "x)", "b": [True]}]),
        ("<|tool_call>call:f({a:1})<tool_call|>", "", [{"a": 1}]),
        ("<|tool_call>call:f()<tool_call|>", "", [{}]),
        ("<|tool_call>call:f(1)<tool_call|>", "call:f(1)", []),
        ("So call:f{a:1}<tool_call|>call:f(a:2)<tool_call|>", "So ", [{"a": 1}, {"a": 2}]),
        ("call:f{a:1}", "", [{"a": 1}]),
        ("So\ncall:f{a:1}", "So", [{"a": 1}]),
        ("<|channel>thought\ncall:f{a:1}<tool_call|>", "", [{"a": 1}]),
        ("Write call:f{a:1}", "Write call:f{a:1}", []),
        ("So\ncall:f{a:1} is how", "So\ncall:f{a:1} is how", []),
        ("call:g{a:1}<tool_call|>", "call:g{a:1}", []),
        ("Your call: go\ncall:f", "Your call: go\ncall:f", []),
    ],
)
def test_round_brackets_and_a_missing_opening_marker_give_a_call_if_there_is_one_reading(
    words, reply, text, found
):
    tokens = words.encode(reply, add_bos=False)
    assert parse(words, GEMMA, tokens, tools={"f": Signature()})[1:] == (text, found)


def test_a_stop_at_the_closing_marker_keeps_the_call(words):
    tokens = words.encode(written(GEMMA, [{"a": 1}, {"a": 2}]), add_bos=False)
    assert parse(words, GEMMA, tokens, stops=["<tool_call|>"]) == ("Hm", "So", [{"a": 1}])


TAGGED = syntax_of(r"<think> \n</think>\n <tool_call><function=")
TYPES = {
    "text": {"type": "string"},
    "n": {"type": "integer"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "either": {"type": ["string", "array"]},
    "word": {"enum": ["None", None]},
    "linked": {"$ref": "#/properties/text"},
}


def parse_tagged(words, reply, **parsing):
    tools = {"f": signature_of({"properties": TYPES})}
    return parse(words, TAGGED, words.encode(reply, add_bos=False), tools=tools, **parsing)


def tagged(body):
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>\n"


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("text", "12", "12"),
        ("text", "None", "None"),
        ("text", "\n a\n</tool_call> b\n", "\n a\n</tool_call> b\n"),
        ("text", "a</parameter>b <parameter=x>", "a</parameter>b <parameter=x>"),
        (
            "text",
            tagged("<parameter=n>\n1\n</parameter>\n"),
            tagged("<parameter=n>\n1\n</parameter>\n"),
        ),
        ("linked", "[1]", "[1]"),
        ("n", " 12 ", 12),
        ("maybe", "None", None),
        ("maybe", "null", None),
        ("maybe", "12", "12"),
        ("either", '["a"]', ["a"]),
        ("either", '"a"', '"a"'),
        ("word", "None", "None"),
        ("unknown", "[True]", [True]),
        ("unknown", "NaN", "NaN"),
    ],
)
def test_a_tagged_value_takes_its_type_from_the_schema(words, name, text, value):
    reply = tagged(f"<parameter={name}>\n{text}\n</parameter>\n")
    assert parse_tagged(words, reply) == ("", "", [{name: value}])


@pytest.mark.parametrize("line_break", ["\n", ""])
@pytest.mark.parametrize("closed", [(), ("text",), ("n",)])
def test_a_value_without_its_closing_tag_ends_at_the_next_tag(words, closed, line_break):
    parts = [
        part
        for name, value in (("text", "a"), ("n", "1"))
        for part in [f"<parameter={name}>", value, *["</parameter>"] * (name in closed)]
    ]
    reply = tagged(line_break.join([*parts, ""])) + tagged("<parameter=n>\n2\n</parameter>\n")
    assert parse_tagged(words, reply) == ("", "", [{"text": "a", "n": 1}, {"n": 2}])


def test_a_tagged_call_needs_no_opening_tag(words):
    reply = "So" + tagged("<parameter=n>\n2\n</parameter>\n").removeprefix("<tool_call>")
    assert parse_tagged(words, reply) == ("", "So", [{"n": 2}])


def test_the_templates_line_breaks_are_no_content(words):
    assert parse_tagged(words, "<think>\nHm\n</think>\nYes\nNo", stops=["\n"]) == ("Hm", "Yes", [])
    assert parse_tagged(words, "<think>\nHm\n</think>\n" + tagged("") * 2) == ("Hm", "", [{}, {}])
