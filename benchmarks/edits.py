"""Replies that mostly copy a text: the starter over HTTP, against llama.cpp on its base model.

Usage: .venv/bin/python -m benchmarks.edits [LLAMA-SERVER]
Given the path of a llama-server, it also times that, with its n-gram drafts. It then writes some of
the same replies on random weights of Nemotron 3B's widths, and times their steps.
"""

import random
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import httpx
import llama_cpp
import numpy as np

from benchmarks.cursors import is_code, modules
from benchmarks.starter import both, greedy_tokens, prompt_of
from denoised.cli.tables import table
from denoised.engine.core.step_times import StepTimes
from denoised.fetch import smol
from denoised.host import cpus
from denoised.models.description import describe
from denoised.settings import Settings
from denoised.steps.arrays import Ints
from denoised.steps.segment import Output, Segment
from denoised.telemetry.logs import configure_logs
from harness.backends import loaded
from harness.ggufs import shares
from harness.server import Server, wait_until
from harness.tasks import decode, decoder_for, generate_task
from recipes.starter.held_out import OPEN

_LINES = 40
_EXCERPTS = 4
_PREDICTED = 3
_OPEN = 8
_PREDICTED_LIMIT = 200
_REPLAYED = 1

Tokenised = list[Ints]  # a prompt, its reply and its prediction


@dataclass(frozen=True, kw_only=True)
class Case:
    prompt: str
    limit: int
    prediction: str = ""


def _copies(model: llama_cpp.Llama) -> Iterator[Case]:
    """So small a model talks about code unless its answer is begun, so the first line is given."""
    rng = random.Random(0)
    files = modules(held_in=False)
    orders = "Copy this code exactly.", "Copy this code, and rename self to this."
    for index in range(_EXCERPTS):
        excerpt: list[str] = []
        while sum(map(is_code, excerpt)) < _LINES // 2 or "def " not in excerpt[0]:
            lines = rng.choice(files)
            excerpt = lines[rng.randrange(len(lines) - _LINES) :][:_LINES]
        code = "".join(excerpt)
        question = f"{orders[index % 2]}\n\n```python\n{code}```"
        prompt = f"{prompt_of(model, question)}```python\n{excerpt[0].rstrip()}"
        yield Case(prompt=prompt, limit=len(model.tokenize("".join(excerpt[1:]).encode())))


def _predicted(server: Server, model: llama_cpp.Llama, *, is_scattered: bool) -> Iterator[Case]:
    """The prediction is the reply itself, with a tenth of its words replaced."""
    rng = random.Random(0)
    for question in list(OPEN)[:_PREDICTED]:
        prompt = prompt_of(model, question)
        reply = server.complete(prompt, max_tokens=_PREDICTED_LIMIT).json()["choices"][0]["text"]
        words = reply.split(" ")
        count = round(len(words) / 10)
        first = rng.randrange(len(words) - count)
        wrong = (
            rng.sample(range(len(words)), count) if is_scattered else range(first, first + count)
        )
        for index in wrong:
            words[index] = "zebra"
        yield Case(prompt=prompt, limit=_PREDICTED_LIMIT, prediction=" ".join(words))


def _over_http(http: httpx.Client, case: Case) -> Counter[str]:
    body = {"prompt": case.prompt, "max_tokens": case.limit, "temperature": 0}
    body |= {"cache_prompt": False, "prediction": {"type": "content", "content": case.prediction}}
    usage = http.post("/v1/completions", json=body).raise_for_status().json()["usage"]
    return Counter(tokens=usage["completion_tokens"], steps=usage.get("steps", 0))


def _plain_loop(model: llama_cpp.Llama, case: Case) -> Counter[str]:
    written = greedy_tokens(model, case.prompt, case.limit)
    return Counter(tokens=sum(token != smol.END for token, _ in written))


@contextmanager
def _llama_server(program: str, model: str) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program, "-m", model, "--port", str(port), "-t", str(cpus.usable_cores())]
    command += ["-c", "2048", "-np", "1", "--spec-type", "ngram-simple", "--log-disable"]
    transport = httpx.HTTPTransport(retries=10)
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, transport=transport)
    with subprocess.Popen(command) as process, client:
        try:
            wait_until(lambda: client.get("/health").is_success)
            yield client
        finally:
            process.terminate()


def _our_steps(path: Path, texts: list[Tokenised]) -> float:
    """Returns the seconds of the steps that write these replies. Its own drafts all fail."""
    description = describe(path)
    parameters = description.method(Settings()).parameters
    traits = description.traits(description.load_vocabulary())
    traits = replace(traits, step_rows=512, end_tokens=frozenset())
    times = StepTimes()
    seconds = []

    def step(wanted: Ints, segment: Segment) -> Output:
        began = time.perf_counter()
        (output,) = backend.run([(context, segment)])
        if segment.is_prefill:
            return output
        seconds.append(time.perf_counter() - began)
        times.record([segment], seconds[-1])
        if segment.last_visible is None:
            return output
        best = wanted[segment.positions[segment.outputs] + 1]
        return replace(output, samples=replace(output.samples, best=best, drawn=best))

    with loaded(path, 2048, traits.step_rows) as (backend, context):
        for prompt, reply, prediction in texts:
            task = generate_task(
                prompt=prompt,
                prediction=prediction,
                max_tokens=len(reply),
                parameters=parameters,
                traits=traits,
            )
            decoder = decoder_for(task, step_cost=partial(times.cost, batch_size=1))
            decode(decoder, partial(step, np.concatenate([prompt, reply])))
    return sum(seconds)


def _llama_cpp_steps(path: Path, texts: list[Tokenised]) -> float:
    threads = dict.fromkeys(("n_threads", "n_threads_batch"), cpus.usable_cores())
    seconds = 0.0
    with closing(
        llama_cpp.Llama(str(path), n_ctx=2048, flash_attn=True, verbose=False, **threads)
    ) as peer:
        for prompt, reply, _ in texts:
            peer.reset()
            peer.eval(prompt.tolist())
            began = time.perf_counter()
            for token in reply.tolist():
                peer.eval([token])
            seconds += time.perf_counter() - began
    return seconds


def _at_nemotrons_widths(model: llama_cpp.Llama, cases: list[Case], folder: Path) -> str:
    def tokens_of(text: str) -> list[int]:
        return model.tokenize(text.encode(), add_bos=False, special=True)

    texts = []
    for case in cases[:_REPLAYED]:
        reply = [token for token, _ in greedy_tokens(model, case.prompt, case.limit)]
        parts = tokens_of(case.prompt), reply, tokens_of(case.prediction)
        # The cut-down model has a smaller vocabulary.
        texts.append([np.array(part, np.int32) % 10_000 + 1000 for part in parts])
    path = shares.model_file("Nemotron-3B", folder)
    return f"{_llama_cpp_steps(path, texts) / _our_steps(path, texts):.2f}x"


def main(llama_server: str | None = None) -> None:
    """All take turns at each prompt, and each time includes the prefill."""
    configure_logs("warning")
    with ExitStack() as stack:
        server, model = stack.enter_context(both("Q8_0"))
        writers: dict[str, Callable[[Case], Counter[str]]] = {
            "denoised": partial(_over_http, server.http),
            "llama.cpp's plain loop": partial(_plain_loop, model),
        }
        if llama_server:
            client = stack.enter_context(_llama_server(llama_server, model.model_path))
            writers["llama-server with n-gram drafts"] = partial(_over_http, client)
        predicted = partial(_predicted, server, model)
        questions = list(OPEN)[:_OPEN]
        kinds = {
            f"Copying or editing {_LINES} lines": list(_copies(model)),
            "A prediction with one wrong passage": list(predicted(is_scattered=False)),
            "A prediction with scattered wrong words": list(predicted(is_scattered=True)),
            "Open questions": [Case(prompt=prompt_of(model, each), limit=96) for each in questions],
        }
        rows = []
        for kind, cases in kinds.items():
            totals = {name: Counter[str]() for name in writers}
            for case in cases:
                for name, write in writers.items():
                    # Our server leaves a core to any program that was busy in the last second.
                    time.sleep(1.1 if name == "denoised" else 0.1)
                    began = time.perf_counter()
                    totals[name].update(write(case), seconds=time.perf_counter() - began)
            rates = [total["tokens"] / total["seconds"] for total in totals.values()]
            shown = [f"{rate:.0f} ({rate / rates[1]:.2f}x)" for rate in rates]
            ours = totals["denoised"]
            rows.append([kind, f"{ours['tokens'] / ours['steps']:.1f}", *shown])
            rows[-1].append(_at_nemotrons_widths(model, cases, Path(model.model_path).parent))
        print(table(["Tokens a second", "Our tokens a step", *writers, "Nemotron's steps"], rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
