"""The time of a step on random weights of the published sizes. It is meant for a GPU.

Usage: .venv/bin/python -m scripts.speed.published_sizes FOLDER
The two files, of 22 GB together, are written in FOLDER unless they are there.
"""

import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import gguf
import numpy as np

from denoised.steps import Attention, Question, Rows
from denoised.telemetry.logs import configure_logs
from scripts.gemma import full_size
from tests.support import tiny
from tests.support.backends import loaded, some_tokens, two_way

REPEATS, PROMPT, BLOCK, CANVAS = 9, 512, 32, 256
REQUESTS = (1, 2, 4, 8)


def write_llada_8b(path):
    width, inner, layers, vocabulary = 4096, 12288, 32, 126464
    layer = {
        **{f"{name}_norm": ("F32", width) for name in ("attn", "ffn")},
        **{f"attn_{name}": ("Q4_K", width, width) for name in ("q", "k", "v", "output")},
        **{f"ffn_{name}": ("Q4_K", width, inner) for name in ("gate", "up")},
        "ffn_down": ("Q6_K", inner, width),
    }
    tensors = {
        "token_embd.weight": ("Q4_K", width, vocabulary),
        "output_norm.weight": ("F32", width),
        "output.weight": ("Q6_K", width, vocabulary),
        **{f"blk.{i}.{name}.weight": spec for i in range(layers) for name, spec in layer.items()},
    }
    writer = gguf.GGUFWriter(path, "llada")
    sizes = {"block_count": layers, "embedding_length": width, "feed_forward_length": inner}
    sizes |= {"attention.head_count": 32, "attention.head_count_kv": 32}
    tiny.add_keys(writer, tiny.masked_keys("llada") | {f"llada.{k}": v for k, v in sizes.items()})
    tiny.add_vocabulary(writer, vocabulary)
    full_size.fill(writer, tensors)


def milliseconds(backend, work, question):
    """With the head and the sampling."""
    times = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        for output in backend.run(work):
            output.summary(question)
        times.append(time.perf_counter() - began)
    return f"{1000 * median(times):.1f}"


def in_company(backend, rows, question):
    contexts = [backend.new_context(2048) for _ in range(max(REQUESTS))]
    work = [(context, rows) for context in contexts]
    times = [f"{count}: {milliseconds(backend, work[:count], question)}" for count in REQUESTS]
    for context in contexts:
        context.free()
    return ", ".join(times)


def masked(path):
    question, block = Question(confidence=True), np.arange(BLOCK, dtype=np.int32)
    whole = replace(two_way(some_tokens(PROMPT)), outputs=block)
    for name in ("llama", "graph"):
        with loaded(path, 2048, backend=name, n_gpu_layers=99) as (backend, context):
            print(
                f"LLaDA-8B, full pass, {name}:", milliseconds(backend, [(context, whole)], question)
            )
            if name == "graph":
                cached = two_way(some_tokens(BLOCK), 64, PROMPT)
                print("LLaDA-8B, cached step, by requests:", in_company(backend, cached, question))


def canvas(path):
    every, draws = np.arange(CANVAS, dtype=np.int32), np.full(CANVAS, 0.5, np.float32)
    tokens = some_tokens(CANVAS, full_size.SIZES.vocabulary)
    rows = Rows(tokens, PROMPT, PROMPT + CANVAS, Attention.CANVAS, every, conditioned=True)
    question = Question(0.6, draws, entropy=True, keep_soft_embeddings=True)
    with loaded(path, 2048, 512, n_gpu_layers=99, max_concurrent=max(REQUESTS)) as (backend, _):
        print("DiffusionGemma, canvas step, by requests:", in_company(backend, rows, question))


if __name__ == "__main__":
    configure_logs("warning")
    folder = Path(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
    print("In milliseconds.")
    for name, write, measure in (
        ("llada", write_llada_8b, masked),
        ("gemma", full_size.write, canvas),
    ):
        if not (file := folder / f"random-{name}.gguf").exists():
            write(file)
        measure(file)
