"""JSON is sized, read and written in pieces. Each must give what one call on the whole would."""

import json

from hypothesis import given
from hypothesis import strategies as st

from denoised.api.http.json_text import read_json, size_of
from denoised.api.http.replies import Joined, Mapped, json_pieces

TEXTS = st.builds(
    lambda unit, count: unit * count,
    st.text('a"\\[,é😀\n', max_size=5),
    st.sampled_from([1, 40_000]),
)
VALUES = st.recursive(
    TEXTS | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=5,
)


def depth(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, inner), default=0) if isinstance(value, dict | list) else 0


@given(VALUES, st.booleans())
def test_pieces_equal_the_whole(value, ascii_only):
    encoder = json.JSONEncoder(separators=(",", ":"), ensure_ascii=ascii_only)
    text = encoder.encode(value)
    assert "".join(json_pieces(value, encoder)) == text
    assert size_of(text.encode()).depth == depth(value)
    assert read_json(f'[{text},"\\ud83d"]'.encode()) == [value, "\ufffd"]


def test_lazy_values_are_written_as_plain_ones():
    lazy = {"a": Mapped(str, range(70)), "b": Joined(iter(['x"', "", "y"])), "c": Mapped(str, [])}
    plain = {"a": list(map(str, range(70))), "b": 'x"y', "c": []}
    assert json.loads("".join(json_pieces(lazy, json.JSONEncoder()))) == plain
