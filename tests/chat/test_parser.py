from hypothesis import given
from hypothesis import strategies as st

from denoised.chat.parser import ReplyParser


def byte_tokens(tokenizer, data):
    vocabulary = tokenizer.vocabulary
    by_piece = {vocabulary.piece(token): token for token in range(vocabulary.size)}
    return [by_piece[bytes([byte])] for byte in data]


def streamed(parser, tokens):
    pieces = [piece for token in tokens for piece in parser.feed([token])] + parser.finish()
    return [piece.text for piece in pieces]


def test_a_character_goes_out_only_when_it_is_whole(tokenizer):
    tokens = byte_tokens(tokenizer, "ü🎉".encode())
    assert streamed(ReplyParser(tokenizer), tokens) == ["ü", "🎉"]


@given(st.binary(max_size=12))
def test_bytes_that_are_not_utf8_are_replaced(tokenizer, data):
    text = "".join(streamed(ReplyParser(tokenizer), byte_tokens(tokenizer, data)))
    assert text == data.decode(errors="replace")


@given(st.text("abc", max_size=12), st.lists(st.text("abc", min_size=1, max_size=3), max_size=3))
def test_text_ends_before_the_first_stop_to_be_complete(tokenizer, text, stops):
    ends = sorted((text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text)
    used, kept = ends[0] if ends else (len(text), len(text))
    parser = ReplyParser(tokenizer, stops)
    assert "".join(streamed(parser, byte_tokens(tokenizer, text.encode()))) == text[:kept]
    assert (parser.stopped, parser.tokens) == (bool(ends), used)
