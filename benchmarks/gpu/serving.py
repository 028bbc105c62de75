"""Speed and memory of `denoised serve` on a card, over HTTP. The weights are random.

Each benchmark yields a table's heading and then its rows. Its docstring is its method.
"""

import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np

from benchmarks.gpu.memory import neighbour, send_longest_prompt
from denoised.host.footprint import MIB
from denoised.runtime.devices import Device
from harness.ggufs import published
from harness.ggufs.published import GEMMA
from harness.server import Server, run_command

Row = tuple[object, ...]

MODELS = [GEMMA, "LLaDA-8B", "LLaDA-MoE", "Dream-7B"]
_CLIENTS = (1, 4, 16)
_GIB = 1024 * MIB


def complete(server: Server, prompt_tokens: int, seed: int, **fields: Any) -> dict[str, Any]:
    """Returns the request's audit record."""
    prompt = np.random.default_rng(seed).integers(300, 100_000, prompt_tokens).tolist()
    return server.closing_record(server.complete(prompt, **fields).raise_for_status())


def time_replies(server: Server, clients: int, **fields: Any) -> tuple[float, float]:
    """Milliseconds a step, and tokens a second: medians of three rounds, after one to warm up."""
    # Random weights never become sure, so the steps are given.
    fields = {"max_tokens": 256, "canvas_steps": 16, "diffusion_steps": 64} | fields
    fields["cache_prompt"] = False

    def one(client: int) -> dict[str, Any]:
        return complete(server, 256 + client, client, **fields)

    step_times = []
    speeds = []
    with ThreadPoolExecutor(clients) as pool:
        for _ in range(4):
            records = list(pool.map(one, range(clients)))
            seconds = [record["timing_s"]["total"] for record in records]
            step_times.append(1000 * mean(seconds) / mean(record["steps"] for record in records))
            speeds.append(sum(record["output_tokens"] for record in records) / max(seconds))
    return median(step_times[1:]), median(speeds[1:])


class Benchmarks:
    def __init__(self, gpu: Device, models: Path, folder: Path) -> None:
        self._gpu = gpu
        self._models = models
        self._folder = folder

    def speed(self) -> Iterator[Row]:
        """With `-np 16 -c 2048`. A reply has 256 tokens after a prompt of 256, and takes 16 steps
        on DiffusionGemma and about 64 on the others. Each cell is a reply's milliseconds divided
        by its steps, then all clients' tokens a second: medians of three rounds. Memory is in MiB:
        what `plan --gpu-memory` allows with its driver, what the server reserved, and what the
        card had in use afterwards, with the CUDA context."""
        yield (
            "Model",
            "Start, s",
            *(f"{n} at once" for n in _CLIENTS),
            "Planned",
            "Reserved",
            "Used",
        )
        for model in MODELS:
            flags = "-np", max(_CLIENTS), "-c", 2048
            free = self._free()
            began = time.monotonic()
            with self._serve(model, *flags) as server:
                start = round(time.monotonic() - began)
                cells = ["{:.1f} ms, {:.0f}".format(*time_replies(server, n)) for n in _CLIENTS]
                reserved = self._reserved(server)
                used = (free - self._free()) // MIB
            yield model, start, *cells, self._planned(model, *flags), reserved, used

    def prefill(self) -> Iterator[Row]:
        """DiffusionGemma's seconds for a prompt of 7,680 tokens: medians of three."""
        yield "Without the prompt cache", "Filling it", "Reading it"
        with self._serve(GEMMA, "-np", 1) as server:

            def seconds(seed: int, cached: bool) -> float:
                fields = {"max_tokens": 1, "canvas_steps": 1, "cache_prompt": cached}
                return complete(server, 7680, seed, **fields)["timing_s"]["encoding"]

            rounds = []
            for seed in range(3):
                rounds.append([seconds(seed, cached) for cached in (False, True, True)])
        yield tuple(f"{median(column):.2f}" for column in zip(*rounds, strict=True))

    def offloading(self) -> Iterator[Row]:
        """Milliseconds a step for one client: medians of three replies. Offloaded replies take
        four steps, for one canvas or one block of 32."""
        yield "Model", "Flags", "ms a step"
        canvas = {"canvas_steps": 4}
        block = {"max_tokens": 32, "diffusion_steps": 4}
        for model, flags, fields in (
            (GEMMA, "--n-cpu-moe 15 --op-offload", canvas),
            (GEMMA, "--n-cpu-moe 15 --no-op-offload", canvas),
            ("LLaDA-8B", "-ngl 17", block),
            ("LLaDA-8B", "-ngl 17 --repack", block),
            ("LLaDA-8B", "--preset exact", {"diffusion_steps": 16}),
            ("LLaDA-8B", "--preset exact --backend llama", {"diffusion_steps": 16}),
        ):
            with self._serve(model, "-np", 1, "-c", 1024, *flags.split()) as server:
                yield model, f"`{flags}`", f"{time_replies(server, 1, **fields)[0]:.0f}"

    def long_prompts(self) -> Iterator[Row]:
        """Another program takes all of the card but a few GiB. The server then gets the longest
        prompt that `/memory` offers. Memory is in MiB, beyond the idle server's."""
        yield "Model", "GiB left", "Tokens", "Seconds", "Reserved", "Peak", "Kept afterwards"
        for model, left in (("Dream-7B", 12), ("Dream-7B", 24), ("LLaDA-MoE", 8), (GEMMA, 21)):
            # Dream's trained context is too short to test memory with.
            long = ["-c", 131072, "--context-pool-n-ctx", 2048] if model == "Dream-7B" else []
            with (
                neighbour(self._gpu, left * _GIB),
                self._serve(model, "-np", 1, "-ngl", "all", *long) as server,
            ):
                idle = least = self._free()
                with ThreadPoolExecutor(1) as client:
                    sent = client.submit(send_longest_prompt, server)
                    while not wait([sent], timeout=0.01).done:
                        least = min(least, self._free())
                served = sent.result()
                complete(server, 16, 0, max_tokens=1, canvas_steps=1)  # its context is freed by now
                peak = (idle - least) // MIB
                kept = (idle - self._free()) // MIB
                seconds = f"{served.seconds:.1f}"
                yield model, left, served.tokens, seconds, served.reserved_mib, peak, kept

    def _serve(self, model: str, *flags: object) -> Server:
        path = published.model_file(model, self._models)
        return Server(self._folder, "-m", path, "--device", self._gpu.name, *flags)

    def _free(self) -> int:
        return self._gpu.reading().free

    def _reserved(self, server: Server) -> int:
        devices = server.memory()["devices"]
        (own,) = (device for device in devices if device["name"] == self._gpu.name)
        return (own["model_bytes"] + own["pool_bytes"]) // MIB

    def _planned(self, model: str, *flags: object) -> int:
        path = published.model_file(model, self._models)
        total = self._gpu.reading().total // MIB
        told = run_command("plan", "--json", "-m", path, "--gpu-memory", f"{total}M", *flags)
        card = json.loads(told.stdout)["devices"][1]
        driver = total * MIB - card["available_bytes"]
        return (card["needed_bytes"] - card["margin_bytes"] + driver) // MIB
