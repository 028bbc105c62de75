"""The worst waits of /health and of a short request, beside costly requests and a busy core.

Usage: .venv/bin/python -m benchmarks.bystander
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from denoised.cli.tables import table
from harness import extremes
from harness.extremes import CHAT, Extreme
from harness.server import Server

_LONG_PROMPT = Extreme(CHAT, lambda: {"messages": [{"role": "user", "content": " a" * 1950}]})


def _row(name: str, server: Server, extreme: Extreme) -> list[object]:
    outcome = extremes.beside_a_bystander(server, extreme)
    server.assert_all_released()
    statuses = ", ".join(map(str, sorted(outcome.statuses)))
    health_ms = round(1000 * outcome.health_seconds)
    bystander_ms = round(1000 * outcome.bystander_seconds)
    taken, allowed = extremes.taken_and_allowed_mib(server)
    return [name, statuses, health_ms, bystander_ms, round(taken), round(allowed)]


def beside_requests(folder: Path) -> Iterator[list[object]]:
    for name, extreme in extremes.KNOWN.items():
        with extremes.server_for(folder, extreme.vocabulary) as server:
            yield _row(name, server, extreme)
    with Server(folder, "-m", "smol-masked") as server:
        yield _row("a 2,000-token prompt, on smol-masked", server, _LONG_PROMPT)


def _reply_seconds(server: Server) -> float:
    time.sleep(0.5)
    replies = (server.chat("What do bees make?", max_tokens=48, seed=1) for _ in range(7))
    return statistics.median(reply.raise_for_status().elapsed.total_seconds() for reply in replies)


def beside_a_busy_core(folder: Path) -> Iterator[list[object]]:
    for name, flags in {"the default": [], "-t 1": ["-t", 1]}.items():
        with Server(folder, "-m", "smol-masked", *flags) as server, ExitStack() as stack:
            idle = _reply_seconds(server)
            hog = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(hog.kill)
            yield [name, f"{idle:.2f}", f"{_reply_seconds(server):.2f}"]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        titles = ["Beside", "Status", "/health, ms", "Bystander, ms", "Peak MiB", "Allowed MiB"]
        print(table(titles, beside_requests(Path(name))), end="\n\n", flush=True)
        titles = ["Threads", "Idle, s", "Beside a busy core, s"]
        print(table(titles, beside_a_busy_core(Path(name))))


if __name__ == "__main__":
    main()
