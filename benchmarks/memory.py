"""Holds reservations against the memory that requests really take. Linux and the CPU only.

Usage: .venv/bin/python -m benchmarks.memory [flags for the servers]
"""

import math
import sys
import tempfile
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from benchmarks.long_replies import LongReply
from denoised.fetch.starter import masked_starter_path
from harness.ggufs import gemma
from harness.ggufs.blocks import write_nemotron
from harness.ggufs.gemma_layout import Sizes
from harness.ggufs.published import Masked, write_masked
from harness.server import Server, peak_resident_mib

# DiffusionGemma's attention and window, on a body that is small enough to fill on a CPU.
CANVAS = Sizes(
    vocabulary=32768, width=512, inner=512, sliding=(True, True, False),
    experts=16, expert_inner=128,
)  # fmt: skip
CONTEXTS = {"masked": (512, 2048, 8192), "canvas": (1024, 4096, 8192)}
WORDS = {"masked": " a", "canvas": "a"}  # one token each
# Three layers that are cheap to run, with as much KV cache as three of Nemotron 3B's.
_NARROW = Masked(
    architecture="llada", vocabulary=320, context=8192,
    layers=3, width=256, inner=256, heads=8, kv_heads=8,
)  # fmt: skip
LONG_REPLIES = {
    "narrow masked": LongReply(
        prompt_tokens=1000, reply_tokens=2048, fields={"block_length": 128, "diffusion_steps": 32}
    ),
    "block": LongReply(
        prompt_tokens=3000, reply_tokens=2048, fields={"self_speculation": False, "block_steps": 1}
    ),
    "canvas": LongReply(prompt_tokens=1000, reply_tokens=2048, fields={"canvas_steps": 1}),
}


def write_models(folder: Path) -> dict[str, Path]:
    canvas = folder / "canvas.gguf"
    gemma.write(canvas, CANVAS)
    long_context = {"mistral3.context_length": 8192}
    return {
        "masked": masked_starter_path(),
        "narrow masked": write_masked(folder / "masked.gguf", _NARROW),
        "block": write_nemotron(folder / "block.gguf", width=512, keys=long_context),
        "canvas": canvas,
    }


def measure(folder, path, flags, *, kind, context, full):
    """With no pool, all that a request needs is allocated for it, and reserved for it."""
    with Server(folder, "-m", path, "--context-pool-size", 0, *flags) as server:
        limit = 256 if kind == "canvas" else 16
        engine = server.engine
        Path(f"/proc/{engine.pid}/clear_refs").write_text("5")  # resets the peak
        before = peak_resident_mib(engine)
        prompt_tokens = context - limit - 1 if full else 8
        reply = server.http.post(
            "/v1/completions",
            json={
                "prompt": WORDS[kind] * prompt_tokens,
                "max_tokens": limit,
                "n_ctx": context,
                "block_length": 16,
                "diffusion_steps": 2,
                "canvas_steps": 2,
            },
            timeout=None,
        )
        record = server.closing_record(reply.raise_for_status())
        reserved = record["allocation"]["request_est_mib"] + server.memory()["prompt_cache_mib"]
        return reserved, peak_resident_mib(engine) - before


def fixed_contexts(folder, paths, flags):
    """Prints a table, and returns whether all its rows are right."""
    print("| Model | Context | Prompt | Reserved, MiB | Taken, MiB | |\n|---|---|---|---|---|---|")
    is_right = True
    for kind, contexts in CONTEXTS.items():
        for context, prompt in product(contexts, ("short", "full")):
            reserved, taken = measure(
                folder, paths[kind], flags, kind=kind, context=context, full=prompt == "full"
            )
            verdict = "ok"
            if not taken <= reserved <= max(1.15 * taken, taken + 32):
                verdict = "off"
                is_right = False
            sizes = f"{reserved:.0f} | {taken:.0f}"
            print(f"| {kind} | {context} | {prompt} | {sizes} | {verdict} |", flush=True)
    return is_right


@dataclass(frozen=True, kw_only=True)
class Grown:
    growths: int
    pauses: int
    standing_mib: float  # the idle server, with its margin
    requests_mib: float  # at their peak
    reserved_mib: float  # with the prompt cache
    taken_mib: float


def measure_growth(folder: Path, flags: list[object], reply: LongReply, requests: int) -> Grown:
    with Server(folder, "--context-pool-size", 0, "--ctx-headroom-tokens", 256, *flags) as server:
        idle = server.memory()
        engine = server.engine
        Path(f"/proc/{engine.pid}/clear_refs").write_text("5")  # resets the peak
        before = peak_resident_mib(engine)
        reply.send_at_once(server, requests)
        server.assert_all_released()
        memory = server.memory()
        # The cache gives way to requests, so the two together stay within the budget.
        both = memory["peak_request_memory_mib"] + memory["prompt_cache_mib"]
        return Grown(
            growths=memory["context_growths"],
            pauses=memory["pauses"],
            standing_mib=idle["tracked_total_with_safety_mib"],
            requests_mib=memory["peak_request_memory_mib"],
            reserved_mib=min(both, idle["free_budget_mib"]),
            taken_mib=peak_resident_mib(engine) - before,
        )


def growing_contexts(folder: Path, paths: dict[str, Path], flags: list[str]) -> bool:
    """One reply grows alone. Three then share the memory that it needed, and so must pause."""
    print("| Model | Requests | Growths | Pauses | Reserved, MiB | Taken, MiB | |")
    print("|---|---|---|---|---|---|---|")
    is_right = True
    for kind, reply in LONG_REPLIES.items():
        own_flags = ["-m", paths[kind], *flags]
        alone = measure_growth(folder, own_flags, reply, requests=1)
        limit = math.ceil(alone.standing_mib + alone.requests_mib)
        crowded = measure_growth(
            folder, [*own_flags, "--memory-limit-mb", limit], reply, requests=3
        )
        for requests, grown in (1, alone), (3, crowded):
            verdict = "ok"
            if grown.taken_mib > grown.reserved_mib:
                verdict = "off"
            elif not grown.growths or (requests > 1 and not grown.pauses):
                verdict = "nothing tested"
            is_right &= verdict == "ok"
            counts = f"{requests} | {grown.growths} | {grown.pauses}"
            sizes = f"{grown.reserved_mib:.0f} | {grown.taken_mib:.0f}"
            print(f"| {kind} | {counts} | {sizes} | {verdict} |", flush=True)
    return is_right


def main(flags):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        paths = write_models(folder)
        are_fixed_right = fixed_contexts(folder, paths, flags)
        print()
        are_growing_right = growing_contexts(folder, paths, flags)
    return not (are_fixed_right and are_growing_right)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
