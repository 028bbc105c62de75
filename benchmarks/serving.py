"""Over HTTP: the prompt cache, the probes under load, and ten times the work. Linux only.

Usage: .venv/bin/python -m benchmarks.serving
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import quantiles

import psutil

from benchmarks.memory import CANVAS
from denoised.cli.bench.prompts import prompt
from harness.ggufs import gemma
from harness.server import Server, peak_resident_mib


def next_turn(folder):
    gemma.write(folder / "canvas.gguf", CANVAS)
    chat = [{"role": "user", "content": prompt(0, 2000)[:1970]}]  # a token for each character
    later = [{"role": "assistant", "content": "The path ends at the bridge."}]
    later.append({"role": "user", "content": "And how long is the walk?"})
    with Server(folder, "-m", folder / "canvas.gguf", "--canvas-steps", 1, "-n", 1) as server:
        server.chat(messages=chat).raise_for_status()
        for cached in (True, False):
            record = server.closing_record(server.chat(messages=chat + later, cache_prompt=cached))
            tokens = f"{record['cached_tokens']} of {record['tokens']['prompt']} tokens cached"
            print(f"The next turn, {tokens}: {record['timing_s']['encoding']:.3f} s")


def probes(server):
    times = {"/health": [], "/memory": []}
    with ThreadPoolExecutor(32) as clients:
        load = [clients.submit(server.chat, prompt(i), max_tokens=96) for i in range(32)]
        while not all(request.done() for request in load):
            for path, own in times.items():
                began = time.perf_counter()
                server.http.get(path).raise_for_status()
                own.append(time.perf_counter() - began)
                time.sleep(0.01)
    for path, own in times.items():
        print(f"{path}: 99th percentile {1000 * quantiles(own, n=100)[-1]:.1f} ms of {len(own)}")


def tenfold(server):
    def cost(words=20, limit=16, queue=1):
        def ask(_):
            never_end = dict.fromkeys(range(3), -100)
            return server.complete(" a" * words, max_tokens=limit, logit_bias=never_end)

        processes = psutil.Process(server.process.pid), server.engine
        for process in processes:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
        began = time.perf_counter()
        with ThreadPoolExecutor(queue) as clients:
            for response in clients.map(ask, range(queue)):
                response.raise_for_status()
        seconds = time.perf_counter() - began
        return f"{seconds:.2f} s, {sum(map(peak_resident_mib, processes)):.0f} MiB"

    for name, small in (("words", 150), ("limit", 24), ("queue", 8)):
        for size in (small, 10 * small):
            print(f"{name} {size}: {cost(**{name: size})}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        next_turn(Path(name))
        with Server(Path(name), "-m", "smol-masked", "-np", 8) as starter:
            probes(starter)
            tenfold(starter)
