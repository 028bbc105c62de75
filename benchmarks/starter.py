"""Measures the starter through the server, against its base model under llama.cpp.

Usage: .venv/bin/python -m benchmarks.starter [equal] [drafts] [speed] [infill]
"""

import colorsys
import random
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from difflib import SequenceMatcher
from functools import cache
from pathlib import Path
from statistics import mean
from typing import Any

import llama_cpp
import numpy as np

from denoised.chat.template import ChatTemplate
from denoised.fetch import smol
from denoised.fetch.starter import ADAPTER, base_folder
from denoised.host import cpus
from harness.server import Server
from recipes.starter.held_out import FACT_LIMIT, FACTS, OPEN, PREDICTABLE

LIMIT = 96
_template = cache(ChatTemplate)
_KINDS = {"Copying, counting and JSON": PREDICTABLE, "Open questions": OPEN}


@contextmanager
def _both(quant: str) -> Iterator[tuple[Server, llama_cpp.Llama]]:
    with tempfile.TemporaryDirectory() as name:
        starter = Path(name) / "starter.gguf"
        base = Path(name) / "base.gguf"
        smol.write_speculating(starter, base_folder(), ADAPTER, quant)
        smol.write_speculating(base, base_folder(), None, quant)
        threads = dict.fromkeys(("n_threads", "n_threads_batch"), cpus.usable_cores())
        with (
            Server(Path(name), "-m", starter, "--no-cache-prompt") as server,
            closing(llama_cpp.Llama(str(base), flash_attn=True, verbose=False, **threads)) as model,
        ):
            yield server, model


def _greedy(model: llama_cpp.Llama, question: str, limit: int) -> Iterator[tuple[int, Any]]:
    """Yields each token and its logits, with nothing around libllama but an argmax."""
    chat = [{"role": "user", "content": question}]
    prompt = _template(model.metadata["tokenizer.chat_template"]).render(chat)
    tokens = model.tokenize(prompt.encode(), add_bos=False, special=True)
    model.reset()
    for _ in range(limit):
        model.eval(tokens)
        logits = np.ctypeslib.as_array(
            llama_cpp.llama_get_logits_ith(model.ctx, -1), [model.n_vocab()]
        )
        token = int(logits.argmax())
        yield token, logits
        if token == smol.END:
            return
        tokens = [token]


def _ask(server: Server, question: str, limit: int, **fields: object) -> tuple[str, dict[str, int]]:
    reply = server.chat(question, max_tokens=limit, **fields).raise_for_status().json()
    return reply["choices"][0]["message"]["content"], reply["usage"]


def equal() -> None:
    questions = list(dict.fromkeys([*FACTS, *PREDICTABLE, *OPEN]))
    gaps = []
    with _both("F32") as (server, model):
        for question in questions:
            reply, _ = _ask(server, question, FACT_LIMIT)
            written = b""
            for token, logits in _greedy(model, question, FACT_LIMIT):
                written += model.detokenize([token])
                if not reply.encode().startswith(written):
                    second, best = np.sort(logits)[-2:]
                    gaps.append(float(best - second))
                    break
    print(f"{len(questions) - len(gaps)} of {len(questions)} replies equal libllama's in F32")
    print("Where the others part, its two best logits differ by", np.round(gaps, 4).tolist())


def drafts() -> None:
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder)) as server:
        for kind, questions in _KINDS.items():
            usages = [_ask(server, question, LIMIT, draft_length=7)[1] for question in questions]
            tokens = sum(usage["completion_tokens"] for usage in usages)
            steps = sum(usage["steps"] for usage in usages)
            print(f"{kind}: {2 * tokens / steps:.2f} tokens for each draft of 7 and its verifying")


def speed() -> None:
    """The server and llama.cpp take turns at each question. Both times include the prefill."""
    with _both("Q8_0") as (server, model):
        for kind, questions in _KINDS.items():
            totals = Counter()
            for question in questions:
                time.sleep(0.5)  # or the server would still leave a core to libllama
                began = time.perf_counter()
                _, usage = _ask(server, question, LIMIT)
                between = time.perf_counter()
                written = _greedy(model, question, LIMIT)
                tokens = [token for token, _ in written if token != smol.END]
                totals.update(
                    our_tokens=usage["completion_tokens"],
                    our_steps=usage["steps"],
                    our_seconds=between - began,
                    their_tokens=len(tokens),
                    their_seconds=time.perf_counter() - between,
                )
            ours = totals["our_tokens"] / totals["our_seconds"]
            theirs = totals["their_tokens"] / totals["their_seconds"]
            rates = f"{ours:.0f} tokens a second against {theirs:.0f}, {ours / theirs:.2f} times"
            per_step = totals["our_tokens"] / totals["our_steps"]
            print(f"{kind}: {rates}; {per_step:.2f} tokens a step")


def _holes() -> Iterator[tuple[str, str, str]]:
    """Yields holes of two words, with the text around them, from the licence and Python's code."""
    rng = random.Random(0)
    for path in (Path(__file__).parents[1] / "LICENSE", Path(colorsys.__file__)):
        unwrapped = re.sub(r" *\n {3,}(?=[a-z]+ [a-z]+ )", " ", path.read_text())
        words = re.findall(r"\s*\S+", unwrapped)
        for at in rng.sample(range(40, len(words) - 10), 12):
            before = "".join(words[at - 40 : at])
            middle = "".join(words[at : at + 2])
            after = "".join(words[at + 2 : at + 10])
            yield before, middle, after


def infill() -> None:
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder)) as server:
        for is_causal in (True, False):
            fields = {"max_tokens": 12, "self_speculation": is_causal}
            pairs = []
            for before, middle, after in _holes():
                (choice,) = server.complete(before, suffix=after, **fields).json()["choices"]
                pairs.append((choice["text"], middle))
            alike = mean(SequenceMatcher(None, *pair).ratio() for pair in pairs)
            exact = [filled for filled, middle in pairs if filled == middle]
            share = f"{len(exact)} of {len(pairs)} holes are filled exactly"
            print(f"self_speculation {is_causal}: {share}, with a mean similarity of {alike:.2f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (equal, drafts, speed, infill)}
    for name in sys.argv[1:] or parts:
        parts[name]()
