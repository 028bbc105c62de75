"""Inside the engine: a full pass against libllama's, and the share of a step outside ggml.

Usage: .venv/bin/python -m scripts.speed.engine
"""

import ctypes
import os
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median

import llama_cpp
import numpy as np

from denoised.chat.prompts import Chat
from denoised.cli.bench.prompts import QUESTIONS
from denoised.decoding.task import Task
from denoised.engine.core.loop import Loop
from denoised.engine.core.pool import ContextPool
from denoised.engine.messages import Load, Start
from denoised.fetch.starter import masked_starter_path
from denoised.models.description import describe
from denoised.runtime.ggml import ggml
from denoised.serving.model import Model
from denoised.settings import Settings
from denoised.telemetry.logs import configure_logs
from scripts.support.backends import bidirectional, loaded, logits_of, some_tokens

ROWS, OUTPUTS, REPEATS = 256, 16, 9


def requantised(folder):
    params, path = llama_cpp.llama_model_quantize_default_params(), folder / "Q4_0.gguf"
    params.ftype, params.allow_requantize = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0, True
    llama_cpp.llama_model_quantize(
        *map(os.fsencode, (masked_starter_path(), path)), ctypes.byref(params)
    )
    return path


def full_pass(path):
    """The two back ends take turns, so that a busy machine slows both."""
    rows = replace(bidirectional(some_tokens(ROWS)), outputs=np.arange(OUTPUTS, dtype=np.int32))
    with ExitStack() as stack:
        pairs = {n: stack.enter_context(loaded(path, backend=n)) for n in ("graph", "llama")}
        times = {name: [] for name in pairs}
        for _ in range(REPEATS):
            for name, pair in pairs.items():
                began = time.perf_counter()
                logits_of(*pair, rows)
                times[name].append(time.perf_counter() - began)
    return ", ".join(f"{name} {1000 * median(each):.0f} ms" for name, each in times.items())


def outside_ggml(clients):
    """All of a step but ggml's computing, allocating and clearing."""
    description, inside = describe(masked_starter_path()), []
    model, sampler = Model(description, Settings()), description.method(Settings())
    names = (
        "backend_sched_graph_compute_async",
        "backend_sched_alloc_graph",
        "backend_tensor_memset",
    )
    real = {name: getattr(ggml, name) for name in names}

    def timed(function):
        def call(*arguments):
            began = time.perf_counter()
            result = function(*arguments)
            inside.append(time.perf_counter() - began)
            return result

        return call

    with loaded(masked_starter_path()) as (backend, _):
        loop, total = Loop(backend, ContextPool(backend, Load(clients, 2048)), id, batching=True), 0
        vars(ggml).update({name: timed(function) for name, function in real.items()})
        for number, question in enumerate(QUESTIONS):
            tokens = model.encode(Chat([{"role": "user", "content": question}], [], {}), 999)
            task = Task(tokens, 96, 0, sampler, model.traits, repeatable=False)
            loop.handle(Start(number, task, True, 2048, 2048))
            began = time.perf_counter()
            while loop.busy and (number + 1) % clients == 0:
                loop.step()
            total += time.perf_counter() - began
        vars(ggml).update(real)
    return 1 - sum(inside) / total


if __name__ == "__main__":
    configure_logs("warning")
    with tempfile.TemporaryDirectory() as name:
        print("A full pass, Q8_0:", full_pass(masked_starter_path()))
        print("A full pass, Q4_0:", full_pass(requantised(Path(name))))
    for count in (1, 8):
        print(f"Outside ggml, {count} at once: {outside_ggml(count):.1%}")
