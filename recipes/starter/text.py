"""Text to tokens and back, for training the starter's adapter."""

from functools import cache

from jinja2 import Template
from tokenizers import Tokenizer

from denoised.fetch import smol

_TEMPLATE = Template(smol.TRAINING_TEMPLATE)


@cache
def _tokenizer():
    return Tokenizer.from_pretrained(smol.BASE_MODEL)


def encode(text):
    return _tokenizer().encode(text).ids


def decode(tokens):
    return _tokenizer().decode(tokens)


def encode_chat(messages):
    return encode(_TEMPLATE.render(messages=messages, add_generation_prompt=True))
