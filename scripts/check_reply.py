"""Starts `scripts/serve`, asks a question, and stops the server, on any operating system."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import urlopen

QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}


def answer_of(server: subprocess.Popen[bytes], port: int) -> str:
    while server.poll() is None:
        try:
            urlopen(f"http://127.0.0.1:{port}/health").close()
        except OSError:
            time.sleep(1)
            continue
        url = f"http://127.0.0.1:{port}/v1/chat/completions"
        with urlopen(url, json.dumps(QUESTION).encode()) as reply:
            return str(json.load(reply)["choices"][0]["message"]["content"])
    sys.exit(f"The server exited with {server.returncode}.")


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    began = time.monotonic()
    command = [sys.executable, Path(__file__).with_name("serve"), "--port", str(port)]
    with subprocess.Popen(command) as server:
        try:
            answer = answer_of(server, port)
            print(f"After {time.monotonic() - began:.0f} s: {answer}")
        finally:
            if sys.platform == "win32":
                # Ctrl-C can be sent only to the whole console, and so to us.
                signal.signal(signal.SIGINT, signal.SIG_IGN)
                os.kill(0, signal.CTRL_C_EVENT)
            else:
                server.terminate()
    if "Paris" not in answer or server.returncode:
        sys.exit(f"The answer is wrong, or the server exited with {server.returncode}.")


if __name__ == "__main__":
    main()
