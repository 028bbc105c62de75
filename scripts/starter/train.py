"""Trains an adapter further, into FOLDER/checkpoint.pt. Run it again to carry on after a stop.

Usage: .venv/bin/python -m scripts.starter.train FOLDER [ADAPTER.safetensors]
FOLDER holds the answers from make_data. The default adapter is the shipped one.
"""

import random
import sys
import time
from pathlib import Path
from statistics import mean

import torch
from safetensors.torch import load_file

from denoised.fetch.starter import ADAPTER, base_folder
from scripts.starter.lessons import Lessons
from scripts.starter.make_data import read_answers
from scripts.starter.network import Network
from scripts.starter.objective import Objective, run
from scripts.starter.optimiser import Optimiser, measure_inputs
from scripts.starter.passes import Passes

SEED, STEPS, ROWS_A_STEP, SAVE_EVERY = 0, 800, 560, 25
PEAK_RATE, WARM_UP, COOL_DOWN = 3e-4, 5, 0.6
CERTAINTY, CERTAINTY_FROM = 3.0, 0.7


def draw_batch(lessons, first, rows):
    batch = []
    while sum(len(each.tokens) for each in batch) < rows:
        number = first + len(batch)
        batch.append(Passes(lessons[number], random.Random(number)))
    return batch


def rate(step):
    return PEAK_RATE * min((step + 1) / WARM_UP, 1, (1 - step / STEPS) / COOL_DOWN)


def report(step, seconds, rights):
    shares = (
        f"{kind} "
        + " ".join(f"{mean(rights[kind, distance] or [0]):.0%}" for distance in range(1, 6))
        for kind in ("answer", "drill", "hole")
    )
    print(f"step {step}, {seconds:.0f} s; right by distance: {', '.join(shares)}", flush=True)
    rights.clear()


def main(folder, adapter=ADAPTER):
    network, path = Network(base_folder(), load_file(adapter)), folder / "checkpoint.pt"
    lessons, objective = Lessons(read_answers(folder), SEED), Objective(network)
    whiteners = measure_inputs(network, lambda: run(network, draw_batch(lessons, -100, 3000)))
    optimiser = Optimiser(network.adapter, whiteners)
    state = {"adapter": network.adapter, "momentum": optimiser.momentum, "step": 0, "lessons": 0}
    if path.exists():
        state = torch.load(path)
        network.adapter.update(state["adapter"])
        optimiser.momentum.update(state["momentum"])
    started = time.monotonic()
    for step in range(state["step"], STEPS):
        batch = draw_batch(lessons, state["lessons"], ROWS_A_STEP)
        loss = objective.loss(batch, CERTAINTY * (step >= CERTAINTY_FROM * STEPS))
        loss.backward()
        optimiser.step(rate(step))
        state.update(step=step + 1, lessons=state["lessons"] + len(batch))
        if state["step"] % SAVE_EVERY == 0:
            torch.save(state, path.with_suffix(".partial"))
            path.with_suffix(".partial").replace(path)
            report(state["step"], time.monotonic() - started, objective.rights)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
