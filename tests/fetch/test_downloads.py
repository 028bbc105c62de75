"""Downloads go on where they stopped, are verified, and keep their revision."""

import hashlib
import random
import shutil
import signal
import subprocess
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from denoised.errors import StartupError
from denoised.fetch import progress
from denoised.fetch.locate import locate
from denoised.fetch.options import FetchOptions
from denoised.settings import Settings
from harness.ggufs.tiny import write_masked
from harness.server import COMMAND, PATIENCE, environment, run_command, wait_until
from tests.support.hub import hub_environment, stand_in_hub

CHUNK = constants.DOWNLOAD_CHUNK_SIZE  # the library writes this much at a time
OLD = random.Random(1).randbytes(5000)
NEW = random.Random(2).randbytes(5000)


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    path = write_masked(tmp_path_factory.mktemp("large") / "m.gguf", vocabulary=30_000)
    assert path.stat().st_size > CHUNK
    return path.read_bytes()


def fetch(name="org/x", **options):
    return locate(Settings(hf_repo=name), FetchOptions(**options))


def unfinished(folder):
    return list(folder.glob("hub/*/blobs/*.incomplete"))


def has_one_chunk(folder):
    return [path.stat().st_size for path in unfinished(folder)] == [CHUNK]


def leave_unfinished(hub_here, start):
    """Makes the cache look as if a download of OLD had stopped after writing `start`."""
    with hub_here({"org/x": {"x.gguf": OLD}}):
        link = fetch()
    blob = link.resolve()
    link.unlink()
    blob.unlink()
    suffix = hashlib.sha256(b"x.gguf").hexdigest()[:8]
    blob.with_suffix(f".{suffix}.incomplete").write_bytes(start)
    return blob


def test_a_killed_server_showed_its_progress_and_the_next_start_goes_on(
    serve, tmp_path, large_model
):
    with stand_in_hub({"org/x": {"x.gguf": large_model}}, stalls_at=CHUNK) as (url, fetched):
        env = hub_environment(url, tmp_path)
        killed = serve("org/x", model=None, env=env, wait=False)
        share = f"{100 * CHUNK // len(large_model)}% of {len(large_model) / 1e6:.1f} MB"
        wait_until(lambda: share in killed.http.get("/health").json()["error"]["message"])
        assert killed.http.get("/health").json()["error"]["code"] == "model_loading"
        killed.process.kill()
        killed.process.wait()
        server = serve("org/x", model=None, env=env)
    assert fetched == ["x.gguf", f"x.gguf from {CHUNK}"]
    assert share in server.log
    assert server.complete(max_tokens=2).status_code == 200
    assert [path.read_bytes() for path in tmp_path.glob("hub/*/blobs/*")] == [large_model]


def test_a_stopped_pull_goes_on_and_prints_the_path(tmp_path, large_model):
    with stand_in_hub({"org/x": {"x.gguf": large_model}}, stalls_at=CHUNK) as (url, fetched):
        env = hub_environment(url, tmp_path)
        with subprocess.Popen([*COMMAND, "pull", "org/x"], env=environment(env)) as stopped:
            try:
                wait_until(lambda: has_one_chunk(tmp_path))
            finally:
                stopped.send_signal(signal.SIGTERM)
            assert stopped.wait(PATIENCE) == 130
        done = run_command("pull", "org/x", env=env)
    assert fetched == ["x.gguf", f"x.gguf from {CHUNK}"]
    (path,) = tmp_path.glob("hub/*/snapshots/*/x.gguf")
    assert (done.returncode, done.stdout) == (0, f"{path}\n")
    assert not unfinished(tmp_path)


def test_a_disk_that_fills_is_named_and_what_was_written_is_kept(tmp_path, large_model):
    # A limit on the size of files makes a write fail, as a full disk does.
    limited = ["bash", "-c", f'ulimit -f {CHUNK // 1024}; exec "$@"', "-", *COMMAND]
    with stand_in_hub({"org/x": {"x.gguf": large_model}}) as (url, _):
        failed = run_command("pull", "org/x", env=hub_environment(url, tmp_path), command=limited)
    assert failed.returncode == 1
    assert "File too large" in failed.stderr.splitlines()[-1]
    assert "HF_HOME" in failed.stderr.splitlines()[-1]
    assert has_one_chunk(tmp_path)


def test_room_for_all_parts_is_checked_before_the_first_byte(hub_here, monkeypatch):
    files = {"x-00001-of-00002.gguf": OLD, "x-00002-of-00002.gguf": NEW}
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=9999))
    with hub_here({"org/x": files}) as fetched, pytest.raises(StartupError, match="make room"):
        fetch()
    assert fetched == []


def test_only_the_rest_of_a_file_needs_room(hub_here, monkeypatch):
    leave_unfinished(hub_here, OLD[:4000])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with hub_here({"org/x": {"x.gguf": OLD}}) as fetched:
        assert fetch().read_bytes() == OLD
    assert fetched == ["x.gguf from 4000"]


def test_a_file_that_arrives_damaged_is_not_kept(hub_here, tmp_path):
    repositories = {"org/x": {"x.gguf": OLD}}
    with hub_here(repositories, damages=True), pytest.raises(StartupError, match="SHA-256"):
        fetch()
    assert not list(tmp_path.glob("hub/*/blobs/*"))
    with hub_here(repositories):
        assert fetch().read_bytes() == OLD


@pytest.mark.parametrize(
    ("start", "requests"),
    [
        (OLD, []),
        (NEW[:100], ["x.gguf from 100", "x.gguf"]),
        (OLD + b"more", ["x.gguf"]),
    ],
    ids=["whole", "damaged", "too long"],
)
def test_an_unfinished_file_is_verified(hub_here, tmp_path, start, requests):
    leave_unfinished(hub_here, start)
    with hub_here({"org/x": {"x.gguf": OLD}}) as fetched:
        assert fetch().read_bytes() == OLD
    assert (fetched, unfinished(tmp_path)) == (requests, [])


def test_what_cannot_be_resumed_is_removed_but_not_another_files_download(hub_here, tmp_path):
    blob = leave_unfinished(hub_here, OLD[:100])
    of_library = blob.with_name(f"{hashlib.sha256(NEW).hexdigest()}.0123abcd.incomplete")
    of_other_file = blob.with_name(f"{'f' * 64}.0123abcd.incomplete")
    of_library.touch()
    of_other_file.touch()
    with hub_here({"org/x": {"x.gguf": NEW}}):
        assert fetch().read_bytes() == NEW
    assert unfinished(tmp_path) == [of_other_file]


def test_a_new_upload_is_taken_only_on_request(hub_here):
    files = {"x.gguf": OLD}
    with hub_here({"org/x": files}) as fetched:
        first = fetch()
        files["x.gguf"] = NEW
        huggingface_hub.hf_hub_download("org/x", "x.gguf")  # another tool shares the cache
        assert (fetch(), first.read_bytes()) == (first, OLD)
        assert fetch(update=True).read_bytes() == fetch().read_bytes() == NEW
    assert fetched == ["x.gguf", "x.gguf"]
    with pytest.raises(StartupError, match="cannot download"):
        fetch(update=True)


def test_a_cache_that_the_library_filled_is_served_as_it_is(hub_here):
    files = {"x-Q4_K_M.gguf": OLD, "x-Q8_0.gguf": b"larger"}
    with hub_here({"org/x": files}) as fetched:
        huggingface_hub.hf_hub_download("org/x", "x-Q4_K_M.gguf")
        files["x-Q4_K_M.gguf"] = NEW
        assert fetch("org/x:Q8_0").read_bytes() == b"larger"
        assert fetch().read_bytes() == OLD
    assert fetched == ["x-Q4_K_M.gguf", "x-Q8_0.gguf"]


def test_a_cached_quant_does_not_stand_in_for_the_usual_one(hub_here):
    with hub_here({"org/x": {"x-Q4_K_M.gguf": OLD, "x-Q8_0.gguf": NEW}}):
        assert fetch("org/x:Q8_0").read_bytes() == NEW
        assert fetch().read_bytes() == OLD


def test_the_library_finds_our_download_without_the_hub(hub_here):
    with hub_here({"org/x": {"x.gguf": OLD}}):
        path = fetch()
    assert huggingface_hub.hf_hub_download("org/x", "x.gguf", local_files_only=True) == str(path)
    scanned = huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE)
    assert (scanned.warnings, scanned.size_on_disk) == ([], len(OLD))


def test_without_the_hub_part_of_a_newer_revision_does_not_hide_a_whole_one(hub_here):
    names = ["x-00001-of-00002.gguf", "x-00002-of-00002.gguf"]
    files = dict.fromkeys(names, OLD)
    with hub_here({"org/x": files}):
        for name in names:
            huggingface_hub.hf_hub_download("org/x", name)
        files[names[0]] = NEW
        huggingface_hub.hf_hub_download("org/x", names[0])
    assert fetch().read_bytes() == OLD


def test_without_symbolic_links_a_file_is_stored_once(hub_here, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", True)
    with hub_here({"org/x": {"x.gguf": OLD}}) as fetched:
        assert fetch().read_bytes() == fetch(update=True).read_bytes() == OLD
    assert (fetched, list(tmp_path.glob("hub/*/blobs/*"))) == (["x.gguf"], [])


def test_a_log_gets_lines_of_progress(monkeypatch):
    monkeypatch.setattr(progress, "_POLL_SECONDS", 0.001)
    lines = []
    monkeypatch.setattr(progress, "log", SimpleNamespace(info=lines.append))
    download = progress.Progress()
    with download.following(16_800_000_000, lambda: 4_200_000_000):
        wait_until(lambda: lines)
    assert (lines[0], download.summary) == ("downloaded 75% of 16.8 GB", None)
