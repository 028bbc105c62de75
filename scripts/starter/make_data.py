"""Has the base model answer the training prompts. Run it again to carry on after a stop.

Usage: .venv/bin/python -m scripts.starter.make_data FOLDER
"""

import json
import random
import re
import sys
from pathlib import Path

from denoised.fetch import smol
from denoised.fetch.starter import base_folder
from scripts.starter import prompts, teacher, text
from scripts.starter.network import Network

SEED, BATCH = 0, 256
# Templates, how many prompts to draw from them, and the most tokens in an answer.
KINDS = [(prompts.BRIEF, 1000, 36), (prompts.OPEN, 1900, 56), (prompts.LONG, 80, 140)]
FOLLOW_UPS, FOLLOW_UP_LIMIT = 96, 44
WHOLE_SENTENCES = re.compile(r".*[^\d\s][.!?]\"?(?=\s|$)", re.S)


def read_answers(folder):
    """Conversations that end with the base model's answer, cut to whole sentences."""
    chats = [
        chat for path in sorted(folder.glob("*-*.json")) for chat in json.loads(path.read_text())
    ]
    return [chat for chat in chats if chat[-1]["content"]]


def _tidy(tokens):
    written = text.decode(tokens)
    runs = list(zip(tokens, tokens[1:], tokens[2:], tokens[3:], strict=False))
    if len(set(runs)) < 0.85 * len(runs):  # it repeats itself
        return ""
    if tokens[-1] == smol.END:
        return written.strip()
    whole = WHOLE_SENTENCES.match(written)
    return whole[0].strip() if whole else ""


def _label(network, chats, limit, stem):
    by_length = sorted(chats, key=lambda chat: len(text.encode_chat(chat)))
    for start in range(0, len(by_length), BATCH):
        path, batch = Path(f"{stem}-{start}.json"), by_length[start : start + BATCH]
        if path.exists():
            continue
        answers = teacher.answer(network, [text.encode_chat(chat) for chat in batch], limit)
        labelled = [
            [*chat, prompts.message("assistant", _tidy(tokens))]
            for chat, tokens in zip(batch, answers, strict=True)
        ]
        path.with_suffix(".partial").write_text(json.dumps(labelled))
        path.with_suffix(".partial").replace(path)
        print(path.name, len(batch), "answers", flush=True)


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    network, rng = Network(base_folder()), random.Random(SEED)
    for number, (templates, count, limit) in enumerate(KINDS):
        drawn = (prompts.opening(templates, rng) for _ in range(count))
        distinct = {json.dumps(chat): chat for chat in drawn}
        _label(network, distinct.values(), limit, folder / f"first{number}")
    short = [c for c in read_answers(folder) if len(c) == 2 and len(c[1]["content"]) < 70]
    second_turns = [
        [*chat, prompts.message("user", rng.choice(prompts.FOLLOW_UPS))]
        for chat in rng.sample(short, FOLLOW_UPS)
    ]
    _label(network, second_turns, FOLLOW_UP_LIMIT, folder / "second")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
