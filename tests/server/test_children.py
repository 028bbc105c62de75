"""An engine that hangs while it loads, and grammar workers that die."""

import pytest

from harness.server import PATIENCE, refusal
from tests.support.children import ENGINE, WORKER, Children

SLOW = "kept = [(b'x' * (2 << 20), time.sleep(0.1)) for _ in range(35)]"


@pytest.fixture
def children(tmp_path):
    return Children(tmp_path)


def test_an_engine_that_spins_at_the_first_start_is_timed_out(children, tiny_file):
    children.begin_with(ENGINE, "end = time.time() + 60\nwhile time.time() < end: pass")
    line = refusal("-m", tiny_file, "--load-timeout", 0.5, env=children.env)
    assert "no progress" in line and "--load-timeout" in line


@pytest.mark.slow  # it waits out a slow load, and then the timeout
def test_a_slow_load_goes_on_and_a_hung_restart_is_tried_again(serve, children):
    children.begin_with(ENGINE, SLOW)
    server = serve("--load-timeout", 2, env=children.env)
    children.begin_with(ENGINE, "script.unlink(); time.sleep(600)")
    server.engine.kill()
    server.wait_for_log("no progress .* starting the engine again")
    assert server.complete(max_tokens=1).is_success


def test_only_a_workers_own_crash_is_blamed_on_the_schema(serve, children):
    server = serve(prelude=children.prelude)
    on_reading = "import pickle, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
    on_reading += "pickle.load = lambda _: "
    for code, expected in [
        (on_reading + "signal.raise_signal(signal.SIGKILL)", (503, "compiler_lost")),
        (on_reading + "signal.raise_signal(signal.SIGTERM)", (503, "compiler_lost")),
        ("sys.modules['llguidance'] = None", (503, "compiler_lost")),
        (on_reading + "signal.raise_signal(signal.SIGSEGV)", (400, "invalid_request")),
        (on_reading + "1 / 0", (400, "invalid_request")),
    ]:
        children.begin_with(WORKER, code)
        response = server.complete(choice=["yes"])
        assert (response.status_code, response.json()["error"]["code"]) == expected, code
    children.begin_with(WORKER, "")
    assert server.complete(choice=["yes"]).is_success


def test_a_workers_slow_start_is_not_blamed_on_the_schema(serve, children):
    children.begin_with(WORKER, "time.sleep(2)")
    server = serve("--schema-timeout", 1, prelude=children.prelude)
    assert server.complete(choice=["yes"]).is_success


def test_an_engine_that_refuses_to_go_on_gives_its_reason(serve):
    code = [
        "from denoised.engine.core.loop import Loop",
        "from denoised.errors import OutOfMemory",
        "def refuse(_): raise OutOfMemory('the card is full')",
        "Loop.step = refuse",
    ]
    server = serve(prelude="\n".join(code))
    assert "the card is full" in server.complete().json()["error"]["message"]
    server.wait_for_log("the card is full; starting the engine again")


@pytest.mark.parametrize(
    ("last_words", "advice"),
    [
        ("CUDA error: out of memory", "try -ngl 0"),
        ("CUDA error: no kernel image is available", "CMAKE_CUDA_ARCHITECTURES"),
    ],
)
def test_an_abort_while_loading_gives_its_reason_and_advice(serve, last_words, advice):
    code = [
        "import os",
        "from denoised.host.system import no_core_dumps",
        "from denoised.runtime.graph_backend import GraphBackend",
        f"def abort(_): no_core_dumps(); os.write(2, b'{last_words}\\n'); os.abort()",
        "GraphBackend.load = abort",
    ]
    server = serve(prelude="\n".join(code), wait=False)
    assert server.process.wait(PATIENCE) == 1
    line = server.log.splitlines()[-1]
    assert f"SIGABRT ({last_words}) while loading" in line
    assert advice in line


def test_a_context_that_cannot_be_had_fails_its_request_and_not_the_engine(serve):
    code = [
        "from denoised.engine.core.pool import ContextPool",
        "from denoised.errors import OutOfMemory",
        "def refuse(_): raise OutOfMemory('the card is full')",
        "ContextPool._check_margin = refuse",
    ]
    server = serve("--free-memory-timeout", 0.1, prelude="\n".join(code))
    engine = server.engine
    fresh = server.complete(max_tokens=1, n_ctx=4000)
    assert (fresh.status_code, "the card is full" in fresh.text) == (503, True)
    assert server.complete(max_tokens=1).is_success
    assert server.engine == engine
    server.assert_all_released()
