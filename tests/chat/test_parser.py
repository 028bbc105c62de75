from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from denoised.chat.parser import ParseOptions, ReplyParser
from denoised.chat.pieces import Text, Thought
from denoised.chat.scanner import Scanner
from denoised.chat.syntax import GEMMA, Syntax
from denoised.chat.tokenizer import Tokenizer
from denoised.runtime.vocabulary import Vocabulary


def byte_tokens(tokenizer, data):
    vocabulary = tokenizer.vocabulary
    by_piece = {vocabulary.piece(token): token for token in range(vocabulary.size)}
    return [by_piece[bytes([byte])] for byte in data]


def streamed(parser, tokens):
    pieces = [piece for token in tokens for piece in parser.feed([token])] + parser.finish()
    return [piece.text for piece in pieces]


def test_a_character_goes_out_only_when_it_is_whole(tokenizer):
    tokens = byte_tokens(tokenizer, "ü🎉".encode())
    assert streamed(ReplyParser(tokenizer, Syntax(), ParseOptions()), tokens) == ["ü", "🎉"]


@given(st.binary(max_size=12))
def test_bytes_that_are_not_utf8_are_replaced(tokenizer, data):
    text = "".join(
        streamed(ReplyParser(tokenizer, Syntax(), ParseOptions()), byte_tokens(tokenizer, data))
    )
    assert text == data.decode(errors="replace")


@given(st.text("abc", max_size=12), st.lists(st.text("abc", min_size=1, max_size=3), max_size=3))
def test_text_ends_before_the_first_stop_to_be_complete(tokenizer, text, stops):
    ends = sorted((text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text)
    used, kept = ends[0] if ends else (len(text), len(text))
    parser = ReplyParser(tokenizer, Syntax(), ParseOptions(stops=stops))
    assert "".join(streamed(parser, byte_tokens(tokenizer, text.encode()))) == text[:kept]
    assert (parser.stopped, parser.tokens) == (bool(ends), used)


@pytest.fixture(scope="module")
def gemma(toy_file):
    return Tokenizer(Vocabulary(toy_file, "gemma4"))


def parse(tokenizer, reply, stops=(), prompt=""):
    parser = ReplyParser(tokenizer, GEMMA, ParseOptions(stops=stops), tokenizer.encode(prompt))
    pieces = parser.feed(tokenizer.encode(reply, add_bos=False)) + parser.finish()
    return ["".join(p.text for p in pieces if isinstance(p, kind)) for kind in (Thought, Text)]


@pytest.mark.parametrize(
    ("reply", "thought", "answer"),
    [
        ("<|channel>thought\nHm.\n<channel|> Yes", "Hm.", " Yes"),
        ("<|channel>thought\n<channel|>thought", "", "thought"),
        ("<|channel>thought", "", ""),
        ("A<channel|>B<|turn><pad>", "", "AB"),
        ("<think>\nHm.</think>\n\nYes", "Hm.", "Yes"),
        ("Use <think> tags", "", "Use <think> tags"),
    ],
)
def test_no_marker_of_a_thought_reaches_the_answer(gemma, reply, thought, answer):
    assert parse(gemma, reply) == [thought, answer]


def test_a_marker_that_is_spelled_out_is_text(gemma):
    assert parse(gemma, gemma.markers.escape("<|channel>x")) == ["", "<|channel>x"]


def test_a_stop_text_applies_to_the_answer_only(gemma):
    assert parse(gemma, "<|channel>thought\na.b<channel|>c.d", ["."]) == ["a.b", "c"]


@pytest.mark.parametrize(("end", "thought"), [("", "a"), ("<channel|>", "")])
def test_the_parser_starts_where_the_prompt_left_it(gemma, end, thought):
    assert parse(gemma, "a<channel|>b", prompt=f"Hi<|channel>thought\n{end}")[0] == thought


@pytest.mark.parametrize(
    ("reply", "stop", "answer"),
    [
        ("a<|tool_call>call:f{}<tool_call|>b", "<tool_call|>", "acall:f{}"),
        ("a\n<|turn>user", "\n<|turn>", "a"),
        ("a<|turn>x<|turn>user b", "<|turn>user", "ax"),
        ("<|channel>thought\nHm<channel|>b", "<channel|>", ""),
        ("<think>\nHm</think>b", "</think>", ""),
    ],
)
def test_a_stop_text_may_spell_a_special_token_or_a_tag(gemma, reply, stop, answer):
    assert parse(gemma, reply, [stop])[1] == answer
    parser = ReplyParser(gemma, GEMMA, ParseOptions(stops=[stop], includes_stop=True))
    pieces = parser.feed(gemma.encode(reply, add_bos=False)) + parser.finish()
    assert "".join(p.text for p in pieces if isinstance(p, Text)) == answer + stop
    assert (parser.stopped, parser.stop) == (True, stop)


def test_a_part_of_a_special_tokens_name_is_no_stop(gemma):
    assert parse(gemma, "a<|turn>b<pad>c", ["turn", "<", "<pad>x"]) == ["", "abc"]


def test_a_reply_that_ends_by_itself_inside_a_thought_has_that_as_its_answer(gemma):
    assert parse(gemma, "<|channel>thought\nParis. Yes", ["."]) == ["Paris. Yes", "Paris"]
    assert parse(gemma, "Paris", prompt="<|channel>thought\n") == ["Paris", "Paris"]
    assert parse(gemma, "Oslo<|channel>thought\nHm") == ["Hm", "Oslo"]
    parser = ReplyParser(gemma, GEMMA, ParseOptions())
    pieces = parser.feed(gemma.encode("<|channel>thought\nCut o", add_bos=False))
    assert pieces + parser.finish(cut_off=True) == [Thought("Cut o")]


def test_each_place_in_the_text_is_tried_once_for_each_stop():
    tries = count()

    class Counted(str):
        def startswith(self, text):
            next(tries)
            return super().startswith(text)

    # One is held whole, while the others come close again and again.
    stops = ["a" * 200 + "b" * 200 + "c", *("a" * n + "c" + "x" * 200 for n in range(1, 8))]
    scanner, text = Scanner(map(Counted, stops)), ("a" * 200 + "b" * 200) * 3
    assert "".join(scanner.feed(character)[0] for character in text) + scanner.flush() == text
    assert next(tries) <= 2 * len(text) * len(stops)
