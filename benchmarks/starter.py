"""Measures the starter through the server, against its base model under llama.cpp.

Usage: .venv/bin/python -m benchmarks.starter [equal] [drafts] [speed] [infill]
"""

import colorsys
import random
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from difflib import SequenceMatcher
from functools import cache
from itertools import pairwise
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
        starter, base = Path(name) / "starter.gguf", Path(name) / "base.gguf"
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
        yield (tokens := [int(logits.argmax())])[0], logits
        if tokens == [smol.END]:
            return


def _ask(server: Server, question: str, limit: int, **fields: object) -> tuple[str, dict[str, int]]:
    reply = server.chat(question, max_tokens=limit, **fields).raise_for_status().json()
    return reply["choices"][0]["message"]["content"], reply["usage"]


def equal() -> None:
    replies, gaps = {}, []
    with _both("F32") as (server, model):
        for question in [*FACTS, *PREDICTABLE, *OPEN]:
            replies[question], written = _ask(server, question, FACT_LIMIT)[0], b""
            for token, logits in _greedy(model, question, FACT_LIMIT):
                written += model.detokenize([token])
                if not replies[question].encode().startswith(written):
                    gaps.append(float(np.diff(np.sort(logits)[-2:])[0]))
                    break
    print(f"{len(replies) - len(gaps)} of {len(replies)} replies equal libllama's in F32")
    print("Where the others part, its two best logits differ by", np.round(gaps, 4).tolist())


def drafts() -> None:
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder)) as server:
        for kind, questions in _KINDS.items():
            usages = [_ask(server, each, LIMIT, draft_length=7)[1] for each in questions]
            tokens, steps = (
                sum(each[key] for each in usages) for key in ("completion_tokens", "steps")
            )
            print(f"{kind}: {2 * tokens / steps:.2f} tokens for each draft of 7 and its verifying")


def speed() -> None:
    """The two take turns at each question. Both times include the prefill."""
    with _both("Q8_0") as (server, model):
        for kind, questions in _KINDS.items():
            totals = np.zeros(5)
            for question in questions:
                time.sleep(0.5)  # or the server would still leave a core to libllama
                began = time.perf_counter()
                usage, between = _ask(server, question, LIMIT)[1], time.perf_counter()
                tokens = sum(token != smol.END for token, _ in _greedy(model, question, LIMIT))
                ours = usage["completion_tokens"], between - began, usage["steps"]
                totals += *ours, tokens, time.perf_counter() - between
            ours, theirs = totals[0] / totals[1], totals[3] / totals[4]
            rates = f"{ours:.0f} tokens a second against {theirs:.0f}, {ours / theirs:.2f} times"
            print(f"{kind}: {rates}; {totals[0] / totals[2]:.2f} tokens a step")


def infill() -> None:
    """Holes of two words, in text that no model here wrote: the licence, and Python's own code."""
    rng, holes = random.Random(0), []
    for path in (Path(__file__).parents[1] / "LICENSE", Path(colorsys.__file__)):
        words = re.findall(r"\s*\S+", re.sub(r" *\n {3,}(?=[a-z]+ [a-z]+ )", " ", path.read_text()))
        for at in rng.sample(range(40, len(words) - 10), 12):
            holes.append(["".join(words[a:b]) for a, b in pairwise((at - 40, at, at + 2, at + 10))])
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder)) as server:
        for is_causal in (True, False):
            fields, pairs = {"max_tokens": 12, "self_speculation": is_causal}, []
            for before, middle, after in holes:
                (choice,) = server.complete(before, suffix=after, **fields).json()["choices"]
                pairs.append((choice["text"], middle))
            alike = mean(SequenceMatcher(None, *pair).ratio() for pair in pairs)
            exact = f"{sum(a == b for a, b in pairs)} of {len(pairs)} holes are filled exactly"
            print(f"self_speculation {is_causal}: {exact}, with a mean similarity of {alike:.2f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (equal, drafts, speed, infill)}
    for name in sys.argv[1:] or parts:
        parts[name]()
