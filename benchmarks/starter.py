"""Measures the starter through the server, against its base model under llama.cpp.

Usage: .venv/bin/python -m benchmarks.starter [equal] [drafts]
"""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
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
def both(quant: str) -> Iterator[tuple[Server, llama_cpp.Llama]]:
    with tempfile.TemporaryDirectory() as name:
        starter = Path(name) / "starter.gguf"
        base = Path(name) / "base.gguf"
        smol.write_speculating(starter, base_folder(), ADAPTER, quant)
        smol.write_speculating(base, base_folder(), None, quant)
        options = dict.fromkeys(("n_threads", "n_threads_batch"), cpus.usable_cores())
        options |= {"n_ctx": 2048, "flash_attn": True, "verbose": False}
        with (
            Server(Path(name), "-m", starter, "--no-cache-prompt") as server,
            closing(llama_cpp.Llama(str(base), **options)) as model,
        ):
            yield server, model


def prompt_of(model: llama_cpp.Llama, question: str) -> str:
    chat = [{"role": "user", "content": question}]
    return _template(model.metadata["tokenizer.chat_template"]).render(chat)


def greedy_tokens(model: llama_cpp.Llama, prompt: str, limit: int) -> Iterator[tuple[int, Any]]:
    """Yields each token and its logits, with nothing around libllama but an argmax."""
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
    with both("F32") as (server, model):
        for question in questions:
            reply, _ = _ask(server, question, FACT_LIMIT)
            written = b""
            for token, logits in greedy_tokens(model, prompt_of(model, question), FACT_LIMIT):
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


if __name__ == "__main__":
    parts = {part.__name__: part for part in (equal, drafts)}
    for name in sys.argv[1:] or parts:
        parts[name]()
