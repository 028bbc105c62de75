"""The server keeps to the file that it opened."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from denoised.errors import StartupError
from denoised.models.description import describe
from denoised.runtime.vocabulary import Vocabulary
from harness.ggufs.tiny import write_masked
from harness.server import SLOWEST, events_of, wait_until
from tests.server.test_faults import causes, health
from tests.support.children import ENGINE, Children


def other_weights(path):
    """The file's bytes with the same header, and zeros for its second half."""
    data = path.read_bytes()
    return data[: len(data) // 2].ljust(len(data), b"\0")


def replace(path):
    (new := path.with_name("new")).write_bytes(other_weights(path))
    new.replace(path)


@pytest.mark.parametrize(("backend", "parts"), [("graph", 1), ("graph", 2), ("llama", 2)])
def test_renaming_replacing_and_deleting_change_no_reply(serve, tmp_path, backend, parts):
    write_masked(tmp_path / "m.gguf", parts=parts)
    paths = sorted(tmp_path.glob("*.gguf"))
    server = serve("--backend", backend, model=paths[0])

    def reply():
        return server.complete(max_tokens=8, seed=1).json()["choices"]

    expected = reply()
    paths[0].chmod(0o400)
    os.link(paths[0], tmp_path / "link")
    moved = paths[0].rename(tmp_path / "moved")
    assert server.complete(choice=["yes"]).json()["choices"][0]["text"] == "yes"
    paths[0].write_bytes(moved.read_bytes())
    moved.unlink()
    for path in paths:
        replace(path)
    server.engine.kill()
    server.wait_for_log("running again")
    assert reply() == expected
    assert server.complete(choice=["no"]).json()["choices"][0]["text"] == "no"
    assert server.http.get("/v1/models").json()["data"][0]["path"] == str(paths[0])
    assert "/proc/" not in server.log


@pytest.mark.parametrize("mode", ["r+b", "wb"], ids=["in place", "truncated"])
def test_overwriting_fails_every_request_and_ends_the_server(serve, tmp_path, mode):
    write_masked(tmp_path / "m.gguf", parts=2)
    first, last = sorted(tmp_path.glob("*.gguf"))
    server, data = serve("-np", 1, model=first), other_weights(last)
    with server.endless_request() as stream, ThreadPoolExecutor() as threads:
        queued = threads.submit(server.complete)
        server.wait_for_memory(queued_requests=1)
        with last.open(mode) as file:
            file.write(data if mode == "r+b" else b"")
        *_, event = events_of(stream)
    assert event["error"]["code"] == health(server) == "model_changed"
    assert (queued.result().status_code, server.complete(**SLOWEST).status_code) == (503, 503)
    assert server.process.wait(60) == 1
    assert f"{last} was overwritten" in server.log.splitlines()[-1]
    assert causes(server) == ["model_changed"] * 3
    assert "Traceback" not in server.log


def test_a_file_that_is_overwritten_during_a_restart_is_not_served(serve, tmp_path):
    children, path = Children(tmp_path), write_masked(tmp_path / "m.gguf")
    server = serve(model=path, prelude=children.prelude)
    children.begin_with(ENGINE, "time.sleep(60)")
    server.engine.kill()
    wait_until(lambda: health(server) == "engine_restarting")
    path.write_bytes(other_weights(path))
    assert server.complete().json()["error"]["code"] == "model_changed"


def test_without_proc_another_file_is_refused(tmp_path):
    model = describe(path := write_masked(tmp_path / "m.gguf"))
    model.file.parts[0]._link = tmp_path / "absent"
    assert model.load_vocabulary().size
    replace(path)
    for read in (model.load_vocabulary, lambda: describe(model.file.parts)):
        with pytest.raises(StartupError, match="no longer the file that was opened"):
            read()


def test_llama_cpps_reasons_show_the_users_path(tmp_path):
    (path := tmp_path / "m.gguf").write_bytes(b"GGUF")
    with pytest.raises(StartupError, match=re.escape(str(path))) as raised:
        Vocabulary(path, "llada")
    assert "/proc/" not in str(raised.value)
