"""Trains the draft adapter into FOLDER/adapter.gguf. Run it again to carry on after a stop.

Usage: .venv/bin/python -m recipes.starter.train FOLDER
FOLDER holds the replies from make_data.
"""

import random
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import mean

import torch
from torch import Tensor
from torch.nn import functional as F

from denoised.fetch import smol
from denoised.fetch.starter import base_folder
from recipes.starter.lessons import Lesson
from recipes.starter.make_data import OPEN_KINDS, read_replies
from recipes.starter.network import Network
from recipes.starter.optimiser import Optimiser, measure_inputs
from recipes.starter.teacher import Reply

SEED, STEPS, SAVE_EVERY = 0, 1400, 50
REPLIES_A_STEP = {"open": 26, "drill": 10}
PEAK_RATE, WARM_UP, COOL_DOWN = 1e-3, 5, 0.7
_SCORED_TOKENS = 6144  # the loss is over so many, which spares most of the head
_SHARPNESS = 2.0  # drafts are held against the greedy token, so the teacher's doubt counts less
_LEAST_WEIGHT = 0.15

Rights = dict[tuple[str, int], list[bool]]  # by kind and distance


def lesson(replies: dict[str, list[Reply]], step: int) -> Lesson:
    rng, drawn = random.Random(f"{SEED} {step}"), list[tuple[str, Reply]]()
    for kind, count in REPLIES_A_STEP.items():
        lengths = [min(len(each["hidden"]), 100) for each in replies[kind]]
        drawn += [(kind, each) for each in rng.choices(replies[kind], lengths, k=count)]
    return Lesson(rng, drawn)


def loss(network: Network, batch: Lesson, rights: Rights) -> Tensor:
    scored = batch.distances > 0
    hidden, distances = network(batch.tokens, batch.attention())[scored], batch.distances[scored]
    # Those of the batch come first, and the lowest ids, which are the commonest, fill the rest.
    order = torch.arange(len(network.head)).index_fill_(0, batch.context, -1)
    vocabulary = order.argsort()[:_SCORED_TOKENS].sort().values
    head, wanted = (
        network.head[vocabulary].bfloat16(),
        torch.searchsorted(vocabulary, batch.wanted[scored]),
    )
    logprobs = F.linear(hidden, head).float().log_softmax(1)
    taught = (_SHARPNESS * F.linear(batch.teacher[scored], head).float()).softmax(1)
    # A token counts as far as those before it in its draft are likely to be accepted.
    chances, weights = logprobs.detach().gather(1, wanted[:, None])[:, 0].exp().tolist(), [1.0]
    for chance, distance in zip(chances, distances[1:].tolist(), strict=False):
        weights.append(1.0 if distance == 1 else weights[-1] * chance**0.5)
    kinds = (kind for kind, is_scored in zip(batch.kinds, scored, strict=True) if is_scored)
    for *key, right in zip(
        kinds, distances.tolist(), (logprobs.argmax(1) == wanted).tolist(), strict=True
    ):
        rights[tuple(key)].append(right)
    return -((taught * logprobs).sum(1) * torch.tensor(weights).clamp(_LEAST_WEIGHT)).mean()


def rate(step: int) -> float:
    return PEAK_RATE * min((step + 1) / WARM_UP, 1, (1 - step / STEPS) / COOL_DOWN)


def report(step: int, seconds: float, rights: Rights) -> None:
    shares = (
        f"{kind} " + " ".join(f"{mean(rights[kind, each] or [0]):.0%}" for each in range(1, 6))
        for kind in ("open", "drill", "hole")
    )
    print(f"step {step}, {seconds:.0f} s; right by distance: {', '.join(shares)}", flush=True)
    rights.clear()


def main(folder: Path) -> None:
    torch.manual_seed(SEED)
    network, path = Network(base_folder()), folder / "checkpoint.pt"
    network.add_adapter()
    replies = {
        kind: [
            each for name in names for each in read_replies(folder, name) if len(each["hidden"]) > 2
        ]
        for kind, names in (("open", OPEN_KINDS), ("drill", ["drill"]))
    }
    samples = [lesson(replies, -step) for step in range(1, 7)]
    whiteners = measure_inputs(network, lambda: [network(s.tokens, s.attention()) for s in samples])
    optimiser = Optimiser(network.adapter, whiteners)
    state = {"adapter": network.adapter, "momentum": optimiser.momentum, "step": 0}
    if path.exists():
        state = torch.load(path)
        network.adapter.update(state["adapter"])
        optimiser.momentum.update(state["momentum"])
    started, rights = time.monotonic(), defaultdict(list)
    for step in range(state["step"], STEPS):
        loss(network, lesson(replies, step), rights).backward()
        optimiser.step(rate(step))
        state["step"] = step + 1
        if state["step"] % SAVE_EVERY == 0:
            torch.save(state, path.with_suffix(".partial"))
            path.with_suffix(".partial").replace(path)
            report(state["step"], time.monotonic() - started, rights)
    halves = {name: values.detach().numpy() for name, values in network.adapter.items()}
    smol.write_adapter(folder / "adapter.gguf", halves)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
