"""Runs `denoised` in a fork of a process that has done the imports, which are most of a start.

Only the tests turn this on. A benchmark needs the start-up time and memory of a real process.
"""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from multiprocessing import forkserver
from pathlib import Path

_ROOT = Path(__file__).parent.parent
_CONTEXT = multiprocessing.get_context("forkserver")
# Variables that Python, the dynamic loader or an import reads, and so a fork would not.
_READ_EARLY = ("PYTHON", "LD_", "OMP_", "HF_", "XDG_", "HOME", "LLAMA_CPP_", "LANG", "LC_", "TZ")

_server_environment = None


def enable():
    """Allows forks from now on. The fork server starts with the first, in this environment."""
    global _server_environment
    _server_environment = dict(os.environ)
    _CONTEXT.set_forkserver_preload(["harness.preload"])


def can_fork(env):
    """Whether a fork would behave like a new process with this environment."""
    if _server_environment is None:
        return False
    differences = env.items() ^ _server_environment.items()
    return not any(name.startswith(_READ_EARLY) for name, _ in differences)


class Fork:
    """A forked command in a session of its own, with the methods of `subprocess.Popen`."""

    def __init__(self, arguments, **options):
        """The options are those of `_run`."""
        self.args = arguments
        self._process = _CONTEXT.Process(target=_run, args=(arguments,), kwargs=options)
        with contextlib.chdir(_ROOT):  # a new fork server looks for harness.preload there
            forkserver.ensure_running()
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run(arguments, *, env, cwd, stdout, stderr, prelude):
    """`stdout` and `stderr` are the paths of files, and `prelude` is code to run first."""
    import denoised.__main__
    from denoised.engine.client.launch import launched_early

    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for stream, path in ((sys.stdout, stdout), (sys.stderr, stderr)):
        with Path(path).open("a") as file:
            os.dup2(file.fileno(), stream.fileno())
    sys.argv = ["denoised", *arguments]
    sys.modules["__main__"] = denoised.__main__  # or spawned children would import pytest
    exec(prelude, {})
    # No thread runs yet, so the first engine can be forked too. Later ones are spawned.
    with launched_early("fork"):
        threading.Thread(target=_exit_with_pytest, daemon=True).start()
        sys.exit(denoised.__main__.main())


def _exit_with_pytest():
    """A server has a session of its own, so it would outlive a pytest that was killed."""
    multiprocessing.parent_process().join()
    os._exit(1)
