"""How far the sum over a row's likeliest tokens is from self-conditioning's full product.

Usage: .venv/bin/python -m scripts.gemma.soft_error [a canvas model, else the two of the tests]
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np

from denoised.chat.prompts import Chat
from denoised.decoding.method import Setup, advance
from denoised.decoding.task import Task
from denoised.models.description import describe
from denoised.runtime.store import read_into, write
from denoised.serving.model import Model
from denoised.settings import Settings
from denoised.steps import Floats, SoftEmbeddings
from denoised.tables import table
from denoised.telemetry.logs import configure_logs
from scripts.support.backends import loaded
from scripts.support.cases import CASES, DATA


def errors_by_step(path: Path, task: Task) -> list[Floats]:
    """Each row's error in the first canvas, at length 1, as the model norms soft embeddings."""
    errors, decoder = [], task.method.decoder(task, Setup())
    steps = decoder.steps()
    with loaded(path, 1024, task.traits.step_rows, preset="exact") as (backend, context):
        segment = next(steps, None)
        while segment and not decoder.reply.blocks:
            if spec := segment.sampling:
                both = np.empty((2, len(segment.tokens), context.layout.soft_width), np.float32)
                conditioning = np.empty_like(both[0])
                read_into(conditioning, context.storage.soft)
                for soft, kind in zip(both, get_args(SoftEmbeddings), strict=True):
                    write(context.storage.soft, conditioning)
                    each = replace(segment, sampling=replace(spec, soft_embeddings=kind))
                    (output,) = backend.run([(context, each)])
                    read_into(soft, context.storage.soft)
                both /= np.linalg.norm(both, axis=-1, keepdims=True)
                errors.append(np.linalg.norm(both[0] - both[1], axis=-1))
            else:
                (output,) = backend.run([(context, segment)])
            segment = advance(steps, output)
    return errors


def rows(path: Path) -> Iterator[list[object]]:
    settings, description = Settings(preset="exact"), describe(path)
    model, method = Model(description, settings), description.method(settings)
    traits = replace(model.traits, step_rows=description.step_rows(settings))
    chats = (Chat(case["request"]["messages"][:1], [], {}) for case in CASES.values())
    tasks = (Task(model.encode(chat, 512), 256, 0, method, traits) for chat in chats)
    canvases = [errors_by_step(path, task) for task in tasks]
    for name, step in {"first": 0, "last": -1}.items():
        errors = np.concatenate([each[step] for each in canvases])
        yield [path.stem, name, *(f"{each:.5f}" for each in (np.median(errors), errors.max()))]


if __name__ == "__main__":
    configure_logs("warning")
    paths = map(Path, sys.argv[1:] or (DATA / f"{name}-canvas.gguf" for name in ("toy", "random")))
    found = (row for path in paths for row in rows(path))
    print(table(["Model", "Step", "Median row", "Worst row"], found))
