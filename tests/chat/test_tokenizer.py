import pytest
from hypothesis import given
from hypothesis import strategies as st

from denoised.chat.effort import CHUNK_LENGTH
from denoised.chat.template import ChatTemplate
from denoised.chat.tokenizer import Tokenizer
from denoised.errors import InvalidRequest, StartupError
from denoised.runtime.vocabulary import Vocabulary

FRAGMENTS = ["<|im_start|>", "<|im_", "start|>", "<|call>", "<|mask|>", "<table>", "<", " ", "é"]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join)


@given(texts, texts)
def test_a_users_text_never_makes_a_marker_even_across_two_strings(tokenizer, first, second):
    template = ChatTemplate("<|im_start|>{{ messages[0] | trim }}{{ messages[1] }}<|call>")
    tokens = tokenizer.encode(template.render(tokenizer.markers.escape([first, second])))
    markers = tokenizer.markers.tokens
    assert [t for t in tokens if t in markers.values()] == [
        markers["<|im_start|>"],
        markers["<|call>"],
    ]
    assert (
        b"".join(map(tokenizer.vocabulary.piece, tokens[1:-1])).decode() == first.strip() + second
    )


@pytest.mark.parametrize("marker", ["<|im_start|>", "<|call>"])
@pytest.mark.parametrize(
    "before", [CHUNK_LENGTH - 13, CHUNK_LENGTH - 5, CHUNK_LENGTH - 1, CHUNK_LENGTH]
)
def test_a_marker_is_found_where_the_work_is_cut(tokenizer, marker, before):
    text, token = "a" * before + marker + "b" * 20, tokenizer.markers.tokens[marker]
    assert tokenizer.encode(text).count(token) == 1
    assert tokenizer.encode(text[: before + 3], text[before + 3 :]) == tokenizer.encode(text)
    escaped = tokenizer.encode(tokenizer.markers.escape(text))
    assert token not in escaped and tokenizer.decode(escaped) == text


def test_a_user_defined_token_that_is_no_marker_stays_one_token(tokenizer):
    assert len(tokenizer.encode(tokenizer.markers.escape("<table>"))) == 1


def test_pieces_give_the_tokens_of_the_whole(starter_file):
    vocabulary = Vocabulary(starter_file, "llada")
    text = "<|im_start|>user\n" + "It's 10:45,  naïve 你好.\n\n  def f(x):\n" * 900 + "x\n" * 4000
    assert Tokenizer(vocabulary).encode(text) == vocabulary.tokenize(text, parse_control=True)


@pytest.mark.parametrize("character", ["a", " ", "\n", "="])
def test_a_long_run_does_not_overflow_the_stack(tokenizer, character):
    assert len(tokenizer.encode(character * 100_000)) == 100_000


@pytest.mark.parametrize(
    "source", ["{{ messages.append(1) }}", "{{ messages.__class__.__mro__[1].__subclasses__() }}"]
)
def test_a_template_is_sandboxed(source):
    with pytest.raises(InvalidRequest) as caught:
        ChatTemplate(source).render([])
    assert "unsafe" in caught.value.detail


def test_a_broken_template_is_refused_with_its_line():
    with pytest.raises(StartupError, match="line 2"):
        ChatTemplate("fine\n{% for %}")
