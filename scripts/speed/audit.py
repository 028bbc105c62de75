"""The time and memory of `denoised audit` on a million records, which repeat a real request's.

Usage: .venv/bin/python -m scripts.speed.audit
"""

import os
import subprocess
import tempfile
import time
from pathlib import Path

from scripts.support.cases import DATA
from scripts.support.server import COMMAND, Server

RECORDS = 1_000_000

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        with Server(Path(name), "-m", DATA / "toy-canvas.gguf") as server:
            server.closing_record(server.chat())
        _, *lines = server.audit_path.read_text().splitlines(keepends=True)
        with (path := Path(name) / "large.jsonl").open("w") as log:
            for number in range(-(-RECORDS // len(lines))):
                log.write("".join(lines).replace('"request_id":1', f'"request_id":{number}'))
        began = time.perf_counter()
        with subprocess.Popen([*COMMAND, "audit", path], stdout=subprocess.DEVNULL) as process:
            peak = os.wait4(process.pid, 0)[2].ru_maxrss >> 10
        seconds, size = time.perf_counter() - began, path.stat().st_size >> 20
        print(f"{size} MiB in {seconds:.1f} s, with {peak} MiB")
