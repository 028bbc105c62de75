"""The engine's process starts before the server has done its imports."""

import multiprocessing

import psutil

from denoised.engine.client.launch import launch, launched_early
from harness.server import has_ended, wait_until


def engines():
    return [child for child in multiprocessing.active_children() if child.name == "denoised-engine"]


def test_a_process_that_was_never_needed_is_ended():
    with launched_early():
        (early,) = engines()
    assert not early.is_alive()


def test_the_first_engine_is_the_early_process_and_ends_quietly_if_it_gets_no_plan():
    with launched_early():
        (early,) = engines()
        launched = launch()
    assert launched.process is early
    launched.pipe.close()
    launched.stderr.close()
    early.join()
    assert early.exitcode == 0


def test_it_does_not_outlive_a_server_that_is_killed_before_it_has_a_plan(serve):
    stall = "import time, denoised.cli.serve as command; command.serve = lambda _: time.sleep(600)"
    server = serve(prelude=stall, wait=False)
    (engine,) = wait_until(psutil.Process(server.process.pid).children)
    server.process.kill()
    wait_until(lambda: has_ended(engine))
