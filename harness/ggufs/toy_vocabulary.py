"""A small vocabulary of Gemma's kind: its markers, byte fallback, and learned merges."""

import json
import re
from pathlib import Path

import gguf

from harness.ggufs.tiny import add_keys

TEMPLATE = Path(__file__).with_name("toy_template.jinja").read_text()
CONTROL = [
    "<pad>",
    "<eos>",
    "<bos>",
    "<unk>",
    "<|turn>",
    "<turn|>",
    "<|think|>",
    "<|tool>",
    "<tool|>",
]
USER_DEFINED = [
    "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>",
    "<|tool_response>", "<tool_response|>", '<|"|>',
]  # fmt: skip
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
SIZE = 512


def learn(text):
    """Characters beyond ASCII get no token, so that they are written byte by byte."""
    from tokenizers import Tokenizer, models, trainers  # comes with the `train` extra

    for marker in CONTROL + USER_DEFINED:
        text = text.replace(marker, "\n")
    alphabet = ["\n", "▁", *map(chr, range(33, 127))]
    learner = Tokenizer(models.BPE())
    room = SIZE - len(CONTROL + USER_DEFINED + BYTES)
    trainer = trainers.BpeTrainer(vocab_size=room, initial_alphabet=alphabet, show_progress=False)
    learner.train_from_iterator(re.findall("▁?[A-Za-z]+", text.replace(" ", "▁")), trainer)
    learned = json.loads(learner.to_str())["model"]
    return sorted(learned["vocab"], key=learned["vocab"].get), [
        " ".join(m) for m in learned["merges"]
    ]


def add_vocabulary(writer, plain, merges, template, size=SIZE):
    plain = plain + [f"filler{i}" for i in range(len(CONTROL + USER_DEFINED + BYTES + plain), size)]
    groups = {
        gguf.TokenType.CONTROL: CONTROL,
        gguf.TokenType.USER_DEFINED: USER_DEFINED,
        gguf.TokenType.BYTE: BYTES,
        gguf.TokenType.NORMAL: plain,
    }
    writer.add_tokenizer_model("gemma4")
    writer.add_token_list([token for tokens in groups.values() for token in tokens])
    writer.add_token_types([kind for kind, tokens in groups.items() for _ in tokens])
    writer.add_token_merges(merges)
    writer.add_chat_template(template)
    ids = {"padding_token_id": 0, "eos_token_id": 1, "bos_token_id": 2, "unknown_token_id": 3}
    flags = {"add_bos_token": True, "add_space_prefix": False}
    add_keys(writer, {f"tokenizer.ggml.{key}": value for key, value in (ids | flags).items()})
