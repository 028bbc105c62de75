"""Has the base model answer the training prompts. Run it again to carry on after a stop.

Usage: .venv/bin/python -m recipes.starter.make_data FOLDER
The replies are kept with their keys and values, which take 8 GB.
"""

import random
import re
import sys
from pathlib import Path

import torch

from denoised.fetch.starter import base_folder
from recipes.starter import drills, prompts, teacher, text
from recipes.starter.network import Network

SEED, BATCH = 0, 256
# Templates, how many prompts to draw from them, and the most tokens in a reply.
OPEN_KINDS = {
    "brief": (prompts.BRIEF, 768, 36),
    "open": (prompts.OPEN, 1792, 72),
    "long": (prompts.LONG, 128, 160),
    "code": (prompts.CODE, 256, 80),
}
DRILLS, DRILL_LIMIT, BEGUN_TOKENS = 1536, 44, 3
_SENTENCE = re.compile(r"(?<=[.!?] )[A-Z][a-z]*(?:,? [a-z]+){6,16}\.")


def read_replies(folder: Path, kind: str) -> list[teacher.Reply]:
    paths = sorted(folder.glob(f"{kind}-*.pt"))
    return [reply for path in paths for reply in torch.load(path, mmap=True)]


def _label(network: Network, given: list[list[int]], limit: int, stem: Path) -> None:
    by_length = sorted(given, key=len)
    for start in range(0, len(by_length), BATCH):
        if not (path := Path(f"{stem}-{start}.pt")).exists():
            replies = teacher.answer(network, by_length[start : start + BATCH], limit)
            torch.save(replies, path.with_suffix(".partial"))
            path.with_suffix(".partial").replace(path)
            print(path.name, sum(len(each["hidden"]) for each in replies), "tokens", flush=True)


def _drill(rng: random.Random, sentences: list[str]) -> list[int]:
    """The base model often ignores such a task, so some replies are begun for it."""
    question, answer = drills.draw(rng, sentences)
    begun = text.encode(answer["content"])[:BEGUN_TOKENS] if rng.random() < 0.6 else []
    return text.encode_chat([question]) + begun


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    network, rng = Network(base_folder()), random.Random(SEED)
    for kind, (templates, count, limit) in OPEN_KINDS.items():
        drawn = (tuple(text.encode_chat(prompts.opening(templates, rng))) for _ in range(9 * count))
        _label(network, list(map(list, dict.fromkeys(drawn)))[:count], limit, folder / kind)
    written = " ".join(text.decode(reply["tokens"]) for reply in read_replies(folder, "open"))
    sentences = _SENTENCE.findall(written)
    _label(network, [_drill(rng, sentences) for _ in range(DRILLS)], DRILL_LIMIT, folder / "drill")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
