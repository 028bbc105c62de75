import numpy as np
import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from denoised.errors import StartupError
from denoised.fetch import starter


def test_an_unfinished_build_is_replaced_and_a_finished_one_is_kept(tmp_path, monkeypatch):
    builds = []

    def write(path, *_):
        builds.append(path)
        path.write_text("whole")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(starter, "base_folder", lambda _: tmp_path)
    monkeypatch.setattr(starter.smol, "write_speculating", write)
    partial = tmp_path / "denoised" / "build.partial"
    partial.parent.mkdir()
    partial.write_text("left by a killed build")

    assert starter.starter_path().read_text() == starter.starter_path().read_text() == "whole"
    assert builds == [partial]
    assert not partial.exists()


@pytest.mark.slow  # it converts and quantises the real weights
def test_a_killed_build_leaves_nothing_broken_and_a_finished_one_is_kept(
    serve, tmp_path, starter_file
):
    env, folder = {"XDG_CACHE_HOME": str(tmp_path)}, tmp_path / "denoised"
    env["HF_HUB_CACHE"] = HF_HUB_CACHE
    killed = serve(model=None, env=env, wait=False)
    partial = folder / "build.partial"
    killed.wait_for_log("building the starter")
    killed.process.kill()
    partial.write_bytes(starter_file.read_bytes()[:5000])
    assert not list(folder.glob("*.gguf"))

    assert "building the starter" in serve(model=None, env=env).log
    assert (folder / starter_file.name).read_bytes() == starter_file.read_bytes()
    assert not partial.exists()
    assert "building the starter" not in serve(model=None, env=env).log


def test_a_base_that_the_adapter_was_not_trained_on_is_refused(hub_here, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    other = {starter.smol.BASE_MODEL: dict.fromkeys(starter.smol.BASE_FILES, b"a new upload")}
    with hub_here(other), pytest.raises(StartupError, match="not the file that the starter was"):
        starter.starter_path()
    assert not list(tmp_path.glob("denoised/*.gguf"))


def test_a_full_disk_is_named_and_the_unfinished_file_is_removed(tmp_path, monkeypatch):
    def write(path, *_):
        path.symlink_to("/dev/full")
        np.zeros(1 << 20).tofile(path)  # as the writer of GGUF files does

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(starter, "base_folder", lambda _: tmp_path)
    monkeypatch.setattr(starter.smol, "write_speculating", write)
    with pytest.raises(StartupError, match="No space left on device"):
        starter.starter_path()
    assert not list(tmp_path.glob("*/*.partial"))
