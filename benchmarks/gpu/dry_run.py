"""Counts what the published shapes ask of CUDA. scripts/gpu/dry-run sets up the stand-in for it.

Kernels compute nothing, so replies are junk. A failed assert or an illegal launch aborts the
process that made it, and this then exits 1. Usage: dry-run [PART...]
The parts are kernels, steps, cards, prompts, growth and faults.
"""

import ctypes
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from benchmarks.gpu.growth import growth
from benchmarks.gpu.memory import neighbour, send_longest_prompt
from denoised.admission.budget import how_it_fits
from denoised.admission.monitor import read_host
from denoised.cli.tables import table
from denoised.decoding.task import Task
from denoised.engine.messages import Failed, FromEngine, Progress
from denoised.errors import OutOfMemory
from denoised.host.footprint import MIB
from denoised.models.description import Description, describe
from denoised.models.loading import plan_backend
from denoised.runtime.expert_timing import skewed_choices
from denoised.settings import Settings
from denoised.settings.decoding import DecodingOptions
from denoised.steps.segment import Attention, Segment
from denoised.telemetry.logs import configure_logs
from harness.ggufs import published
from harness.ggufs.gemma import SIZES
from harness.ggufs.published import GEMMA, SMALL_GEMMA
from harness.server import Server
from harness.tasks import generate_task, new_loop, starting

Result = TypeVar("Result")

_CONTEXT = 2048


@dataclass(frozen=True)
class Case:
    model: str
    cards: str = "h100"
    requests: int = 1
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def flags(self) -> list[str]:
        named = ((f"--{name.replace('_', '-')}", value) for name, value in self.options.items())
        return [flag if value is True else f"{flag}={value}" for flag, value in named]


STEPS = [
    *(Case(GEMMA, requests=count) for count in (1, 4, 16)),
    Case(GEMMA, "4090,4090", 4),
    Case(GEMMA, "4090", options={"cpu_moe": True, "op_offload": True}),
    Case(GEMMA, options={"preset": "exact"}),
    *(Case("LLaDA-8B", requests=count) for count in (1, 16, 32)),
    Case("LLaDA-8B", "4090", options={"n_gpu_layers": 16}),
    Case("LLaDA-MoE", requests=4),
    Case("Dream-7B", requests=4),
    Case("LLaDA2.0-mini", requests=4),
    *(Case("LLaDA2.2-mini", requests=count) for count in (1, 16)),
    # The mock accepts every draft. Adaptive drafts would end each reply within a few steps, and
    # nearly half of the steps would then be prefills.
    *(Case("Nemotron-3B", requests=count, options={"draft_length": 7}) for count in (1, 16)),
]
# No flag says where the weights go. Times in the mock mean nothing, so uploads are asked for.
CARDS = [
    Case(model, f"4090:{mebibytes}", options={"op_offload": True})
    for model in (GEMMA, SMALL_GEMMA)
    for mebibytes in (8192, 12288, 16384)
]
# What one step of DiffusionGemma may take on the H100.
_MOST_LAUNCHES = 1404
_MOST_BYTES = 28e9
# Dream's trained context is short. These let it have its file's, which is a harder test of memory.
_LONG = {"n_ctx": 131072, "context_pool_n_ctx": 2048}
PROMPTS = [
    Case("Dream-7B", "4090:12000", options=_LONG),
    Case("Dream-7B", "4090", options=_LONG),
    Case("Dream-7B", "4090", options=_LONG | {"flash_attn": "off"}),
    Case("Dream-7B", "4090", options=_LONG | {"backend": "llama"}),
    Case("Dream-7B", "h100", options=_LONG),
    Case("LLaDA-MoE", "4090:7000"),
    Case("RND1", "4090,4090"),
    Case("RND1", "h100"),
    Case(GEMMA, "4090"),
    Case(SMALL_GEMMA, "4090:16384"),
    Case(GEMMA, "4090:8192,4090:8192"),
    Case("LLaDA2.2-mini", "4090"),
    Case("Nemotron-3B", "4090:12000"),
]


@dataclass(frozen=True, kw_only=True)
class Counted:
    """The mean of some steps."""

    counts: dict[str, float]
    replayed: float  # the share of steps
    seconds: float
    host_expert_layers: int
    host_bytes: int  # of weights that a step may upload


def take_counts() -> Counter[str]:
    take = ctypes.CDLL(os.environ["GGML_BACKEND_PATH"]).standin_take_counts
    take.restype = ctypes.c_char_p
    return Counter(json.loads(take()))


def on_cards(cards: str, function: Callable[..., Result], *arguments: object) -> Result:
    """In a process of its own, as ggml looks for its devices only once."""
    os.environ["STANDIN_GPUS"] = cards
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawning, configure_logs, ("warning",)) as child:
        return child.submit(function, *arguments).result()


def count_steps(path: Path, case: Case) -> Counted:
    """Keeps that many requests running, each with its own lengths, and counts the later steps."""
    settings = Settings(max_concurrent=case.requests, canvas_steps=48, **case.options)
    model = describe(path)
    fits = partial(how_it_fits, settings, model.lengths(settings), read_host())
    backend = plan_backend(path, settings, fits)
    footprint = backend.footprint(_CONTEXT)
    before = backend.placement.readings()
    backend.load()
    news: list[FromEngine] = []
    loop = new_loop(
        backend, model.family.method, news.append, contexts=case.requests, tokens=_CONTEXT
    )
    tasks = enumerate(_tasks(model, settings))
    running = 0

    def step() -> tuple[Counter[str], float]:
        nonlocal running
        if running < case.requests:
            job, task = next(tasks)
            loop.handle(starting(job, task, _CONTEXT))
            running += 1
        news.clear()
        began = time.perf_counter()
        loop.step()
        seconds = time.perf_counter() - began
        counts = take_counts()
        if any(isinstance(message, Failed) for message in news) or counts["illegal"]:
            raise RuntimeError(f"a step of {case} failed")
        for message in news:
            if isinstance(message, Progress) and message.finish:
                running -= 1
        return counts, seconds

    # A canvas takes 48 steps here, so no request of a canvas model ends meanwhile.
    is_masked = model.family.method.facts.uses_mask_token and backend.placement.all_on_gpus
    warming = 100 if is_masked else case.requests + 2
    steps = 400 if is_masked else 24
    for _ in range(warming):
        step()
    by_step, seconds = zip(*[step() for _ in range(steps)], strict=True)
    counts = sum(by_step, Counter[str]())
    replayed = [counted for counted in by_step if counted["graphs_replayed"] == counted["graphs"]]
    reserved = footprint.weights + footprint.pool(case.requests, _CONTEXT)
    for old, new in zip(before, backend.placement.readings(), strict=True):
        excess = old.free - new.free - reserved[old.name]
        if excess > 0:
            raise RuntimeError(f"{case} took {excess // MIB} MiB more than it reserved")
    return Counted(
        counts=defaultdict(float, {name: count / steps for name, count in counts.items()}),
        replayed=len(replayed) / steps,
        seconds=sum(seconds) / steps,
        host_expert_layers=backend.placement.host_expert_layers,
        host_bytes=backend.placement.uploads(model.file).total(),
    )


def _tasks(model: Description, settings: Settings) -> Iterator[Task[Any]]:
    traits = replace(model.traits(model.load_vocabulary()), step_rows=model.step_rows(settings))
    parameters = model.method(settings, on_gpu=True).parameters
    rng = np.random.default_rng(0)
    while True:
        prompt = np.full(rng.integers(40, 300), 300, np.int32)
        limit = 256
        if model.family.method.facts.uses_mask_token:
            limit = int(rng.integers(64, 257))
            # A trained model settles some three tokens a step.
            options = DecodingOptions(diffusion_steps=limit // 3, block_steps=11)
            parameters = options.applied_to(parameters)
        yield generate_task(
            prompt=prompt,
            max_tokens=limit,
            seed=0,
            parameters=parameters,
            traits=traits,
            repeatable=False,
        )


def kernels(file: Callable[[str], Path], _: Path) -> Iterator[str]:
    counts = on_cards("h100", count_steps, file(GEMMA), Case(GEMMA)).counts
    names = [name.removeprefix("launches of ") for name in counts if name.startswith("launches of")]
    names.sort(key=lambda name: -counts[f"bytes of {name}"])
    rows = [
        [name, round(counts[f"launches of {name}"]), round(counts[f"bytes of {name}"] / 1e6)]
        for name in names
    ]
    rows.append(["all", round(counts["launches"]), round(counts["bytes_moved"] / 1e6)])
    yield f"One step of {GEMMA} on the H100:"
    yield table(["Kernel", "Launches", "MB moved"], rows)
    for name, count in counts.items():
        if name.startswith("expert products in tiles of"):
            yield f"{count:g} {name} rows, which are {_tile_fill(int(name.split()[-1])):.0%} full"
    if counts["launches"] > _MOST_LAUNCHES or counts["bytes_moved"] > _MOST_BYTES:
        raise RuntimeError(f"that is over {_MOST_LAUNCHES} launches or {_MOST_BYTES / 1e9:g} GB")


def _tile_fill(tile_rows: int) -> float:
    """Returns the share of the tiles' rows that a canvas fills, under a trained router's skew."""
    chosen = skewed_choices(SIZES.experts, SIZES.experts_used, SIZES.canvas)
    tiles = np.ceil(np.bincount(chosen.ravel()) / tile_rows).sum()
    return float(chosen.size / (tiles * tile_rows))


def steps(file: Callable[[str], Path], _: Path) -> Iterator[str]:
    def row(case: Case) -> list[object]:
        counted = on_cards(case.cards, count_steps, file(case.model), case)
        return [
            " ".join([case.model, *case.flags]),
            case.cards,
            case.requests,
            round(counted.counts["launches"]),
            round(counted.counts["synchronisations"]),
            f"{counted.counts['bytes_moved'] / 1e9:.1f}",
            f"{counted.counts['bytes_up'] / 1e6:.1f}",
            f"{counted.counts['bytes_down'] / 1e6:.3f}",
            f"{counted.replayed:.0%}",
            f"{1000 * counted.seconds:.1f}",
        ]

    titles = "Launches", "Syncs", "GB moved", "MB up", "MB down", "Steps replayed", "Host ms"
    yield "For each step:"
    yield table(["Model", "Cards", "Requests", *titles], map(row, STEPS))


def cards(file: Callable[[str], Path], _: Path) -> Iterator[str]:
    def row(case: Case) -> list[object]:
        counted = on_cards(case.cards, count_steps, file(case.model), case)
        uploaded = counted.counts["bytes_up"]
        if uploaded > 0.7 * counted.host_bytes + MIB:
            raise RuntimeError(f"{case} uploads experts that it does not use")
        gigabytes = (f"{size / 1e9:.1f}" for size in (counted.host_bytes, uploaded))
        return [case.model, case.cards, counted.host_expert_layers, *gigabytes]

    titles = "Layers with experts on the host", "GB of them", "GB uploaded in a step"
    yield table(["Model", "Card", *titles], map(row, CARDS))


def prompts(file: Callable[[str], Path], folder: Path) -> Iterator[str]:
    for case in PROMPTS:
        # With so small a margin, any memory that was not reserved ends the engine.
        flags = "-m", file(case.model), "-np", 1, "--memory-safety-margin-mb", 80, *case.flags
        with Server(folder, *flags, env={"STANDIN_GPUS": case.cards}) as server:
            served = send_longest_prompt(server)
        name = " ".join([case.model, *case.flags])
        yield f"{name} on {case.cards}: served {served.tokens} tokens, in {served.reserved_mib} MiB"


def cards_opened(path: Path, options: dict[str, Any]) -> list[str]:
    plan_backend(path, Settings(**options)).footprint(_CONTEXT)
    return [name.split()[1] for name in take_counts() if name.startswith("opened")]


def refusals_beside_a_neighbour(path: Path) -> int:
    """Another program takes ever less of the card. Each try must be refused, or run to its end."""
    tokens = 16384
    refusals = 0
    backend = plan_backend(path, Settings())
    backend.load()
    context = backend.new_contexts(1, tokens)[0]
    (gpu,) = backend.placement.gpus
    for left in range(64 * MIB, gpu.reading().free, 64 * MIB):
        with neighbour(gpu, left):
            try:
                backend.reserve(tokens)
            except OutOfMemory:
                refusals += 1
            else:
                backend.warm_up(context, tokens)
                return refusals
        backend.reserve(8)
    raise RuntimeError("the step never fitted")


def refusals_to_grow(path: Path) -> int:
    """A step outgrows its compute buffer on a full card, twice. It must run once there is room."""
    refusals = 0
    backend = plan_backend(path, Settings())
    backend.load()
    backend.reserve(2048)
    (context,) = backend.new_contexts(1, 4096)
    (gpu,) = backend.placement.gpus
    tokens = np.zeros(4096, np.int32)
    segment = Segment(
        tokens=tokens,
        start=0,
        kv_length=len(tokens),
        attention=Attention.BIDIRECTIONAL,
        outputs=tokens[:1],
    )
    work = [(context, segment)]
    with neighbour(gpu, 0):
        for _ in range(2):
            try:
                backend.run(work)
            except OutOfMemory:
                refusals += 1
    backend.run(work)
    return refusals


def faults(file: Callable[[str], Path], _: Path) -> Iterator[str]:
    path = file("Dream-7B")
    for options, expected in (
        ({"device": ["CUDA1"]}, ["CUDA1"]),
        ({"split_mode": "none"}, ["CUDA0"]),
        ({"tensor_split": [0, 1]}, ["CUDA1"]),
        ({"n_gpu_layers": 0}, []),
    ):
        opened = on_cards("4090,4090", cards_opened, path, options)
        if opened != expected:
            raise RuntimeError(f"{options} opened {opened}")
    yield "No card is opened that the options leave out."
    refusals = on_cards("4090", refusals_beside_a_neighbour, path)
    yield f"Beside another program, a long step was refused {refusals} times, and then ran."
    refusals = on_cards("4090", refusals_to_grow, path)
    if refusals != 2:
        raise RuntimeError(f"a compute buffer on a full card was refused {refusals} times, not 2")
    yield "A compute buffer that cannot grow fails its step, and the engine goes on."


def main(names: list[str]) -> None:
    parts = {part.__name__: part for part in (kernels, steps, cards, prompts, growth, faults)}
    if not parts.keys() >= set(names):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        file = partial(published.model_file, folder=folder, sparse=True)
        for part in names or parts:
            for line in parts[part](file, folder):
                print(line, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
