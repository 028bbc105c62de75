"""A real `denoised serve` in a process of its own, on a real socket."""

import json
import os
import re
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path

import httpx
import openai
import psutil
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from harness import forks

COMMAND = [sys.executable, "-m", "denoised"]
PATIENCE = 180  # seconds; only a broken test waits this long


def wait_until(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def environment(extra=None):
    ours = ("DENOISED_", "LLAMA_ARG_", "LLAMA_API_KEY")
    return {k: v for k, v in os.environ.items() if not k.startswith(ours)} | (extra or {})


def _start(arguments, *, command, env, cwd, stdout, stderr, prelude=""):
    """Starts `denoised` with its output in two files. With no `command`, it may be forked."""
    arguments = list(map(str, arguments))
    env = environment(env)
    with Path(stdout).open("w") as output, Path(stderr).open("w") as errors:
        if command is None and forks.can_fork(env):
            return forks.Fork(
                arguments, env=env, cwd=cwd, stdout=stdout, stderr=stderr, prelude=prelude
            )
        assert not prelude, "only a fork can run a prelude"
        return subprocess.Popen(
            [*(command or COMMAND), *arguments],
            env=env,
            cwd=cwd,
            stdout=output,
            stderr=errors,
            start_new_session=True,
        )


def run_command(*arguments, env=None, command=None):
    with tempfile.TemporaryDirectory() as folder:
        stdout = Path(folder, "stdout")
        stderr = Path(folder, "stderr")
        process = _start(
            arguments, command=command, env=env, cwd=Path.cwd(), stdout=stdout, stderr=stderr
        )
        try:
            status = process.wait(PATIENCE)
        finally:
            process.kill()
        return subprocess.CompletedProcess(
            process.args, status, stdout.read_text(), stderr.read_text()
        )


def refusal(*arguments, env=None):
    """The one line with which `serve` refuses to start."""
    result = run_command("serve", "--port", 0, *arguments, env=env)
    assert result.returncode != 0
    (line,) = (line for line in result.stderr.splitlines() if "while the model loads" not in line)
    return line


def is_engine(process):
    """Whether a server's child is its engine, which multiprocessing has spawned or forked."""
    line = " ".join(process.cmdline())
    return "spawn_main" in line or "multiprocessing.forkserver" in line


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def peak_resident_mib(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024


_SDK_TYPES = {
    "chat.completion": ChatCompletion,
    "chat.completion.chunk": ChatCompletionChunk,
    "response": Response,
}
_RESPONSE_EVENT = TypeAdapter(ResponseStreamEvent)


def valid(payload):
    """Holds a reply, chunk or event against the SDK's own type for it."""
    if "sequence_number" in payload:
        _RESPONSE_EVENT.validate_python(payload)
    elif payload.get("object") == "text_completion":
        # The SDK has one type for replies and chunks, which wrongly demands a reason in each.
        choices = [c | {"finish_reason": c["finish_reason"] or "stop"} for c in payload["choices"]]
        # It also lacks the null that an echoed prompt's first token has, at OpenAI too.
        for choice in choices:
            if found := choice["logprobs"]:
                choice["logprobs"] = {k: [x for x in v if x is not None] for k, v in found.items()}
        Completion.model_validate(payload | {"choices": choices})
    elif kind := _SDK_TYPES.get(payload.get("object")):
        kind.model_validate(payload)
    return payload


def _validate_reply(response):
    if response.request.method == "POST" and response.headers["content-type"] == "application/json":
        reply = json.loads(response.read())
        for payload in reply if isinstance(reply, list) else [reply]:
            valid(payload)


def events_of(response):
    """The payloads of a stream, as they arrive."""
    for line in response.iter_lines():
        if line.startswith("data: "):
            yield line[6:] if line == "data: [DONE]" else valid(json.loads(line[6:]))


@cache
def _tls_context():
    """One for all clients, as each would otherwise read the system's certificates again."""
    return ssl.create_default_context()


class Server:
    def __init__(self, folder, *flags, env=None, command=None, prelude="", wait=True):
        """Give `command=COMMAND` for a new Python process, where the tests would fork one.

        `prelude` is Python code that a fork runs first, and whose changes its first engine shares.
        """
        self.audit_path = folder / "audit.jsonl"
        self.log_path = folder / "stderr.txt"
        self.process = _start(
            ["serve", "--port", 0, "--audit-log", self.audit_path, *flags],
            command=command,
            env=env,
            cwd=folder,
            stdout=os.devnull,
            stderr=self.log_path,
            prelude=prelude,
        )
        try:
            if wait:
                self.wait_for_log("is ready at")
        except BaseException:
            self.stop()
            raise

    @cached_property
    def url(self):
        return self.wait_for_log(r"(?:listening|is ready) at (\S+)")[1]

    @cached_property
    def http(self):
        return httpx.Client(
            base_url=self.url,
            timeout=PATIENCE,
            limits=httpx.Limits(),
            verify=_tls_context(),
            event_hooks={"response": [_validate_reply]},
        )

    @cached_property
    def sdk(self):
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key="none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(verify=_tls_context()),
            _strict_response_validation=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def log(self):
        return self.log_path.read_text()

    @property
    def engine(self):
        children = psutil.Process(self.process.pid).children()
        (engine,) = filter(is_engine, children)
        return engine

    def wait_for_log(self, pattern):
        def found():
            exited = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not exited, self.log
            return match

        return wait_until(found)

    def memory(self):
        return self.http.get("/memory").json()

    def wait_for_memory(self, **expected):
        wait_until(lambda: expected.items() <= self.memory().items())

    def complete(self, prompt="Hello", **fields):
        return self.http.post("/v1/completions", json={"prompt": prompt, **fields})

    def chat(self, text="Hello", **fields):
        body = {"messages": [{"role": "user", "content": text}], **fields}
        return self.http.post("/v1/chat/completions", json=body)

    @contextmanager
    def endless_request(self, **fields):
        """A stream that holds its place until it is closed. It needs a model that never ends."""
        body = {"prompt": "Hello", "max_tokens": 1500, "stream": True} | SLOWEST | fields
        with self.http.stream("POST", "/v1/completions", json=body) as response:
            yield response

    @contextmanager
    def engine_paused(self):
        """Requests are admitted meanwhile, but none moves on, however long the test takes."""
        engine = self.engine
        engine.suspend()
        try:
            yield
        finally:
            with suppress(psutil.NoSuchProcess):
                engine.resume()

    @contextmanager
    def held_request(self, **fields):
        """Like `endless_request`, but with the engine paused, so that waiting costs no CPU time."""
        with self.engine_paused(), self.endless_request(**fields) as response:
            yield response

    def start_record(self):
        return wait_until(lambda: self.records("server_start"))[0]

    def records(self, event=None):
        lines = self.audit_path.read_text().split("\n")[:-1]
        return [record for record in map(json.loads, lines) if event in (None, record["event"])]

    def closing_record(self, response):
        """The record that closed the request behind an HTTP response."""
        name = response.headers["x-request-id"]

        def closing():
            records = (record for record in self.records() if record["event"] in CLOSING)
            return [record for record in records if record["x_request_id"] == name]

        return wait_until(closing)[-1]

    def assert_all_released(self):
        self.wait_for_memory(active_requests=0, queued_requests=0)
        memory = self.memory()
        assert memory["active_request_memory_bytes"] == 0
        assert memory["context_pool_available"] == memory["context_pool_size"]

    def stop(self):
        for name in {"http", "sdk"} & vars(self).keys():
            getattr(self, name).close()
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()


CLOSING = ("generation_complete", "request_error")
REFERENCE = {"confidence_threshold": 0, "dual_cache": False, "short_tail": False}
SLOWEST = REFERENCE | {"early_stop": False, "block_length": 1, "guidance_scale": 1}
