"""Projectors from a stand-in hub: beside the model, or built from a checkpoint."""

import json

import pytest
from safetensors.numpy import save

from denoised.runtime.projector import read_projector
from harness.ggufs.vision import SMALL_TOWER, checkpoint_config, random_tower, seeing_toy
from harness.server import run_command
from tests.support.hub import hub_environment, stand_in_hub


@pytest.fixture(scope="module")
def files(toy_file, tmp_path_factory):
    return seeing_toy(toy_file, tmp_path_factory.mktemp("files"))


def sees(server):
    return server.http.get("/props").json()["modalities"]["vision"]


def test_the_projector_beside_a_model_is_used_and_a_restart_needs_no_hub(serve, files, tmp_path):
    model, projector = (path.read_bytes() for path in files)
    repository = {"m-Q8_0.gguf": model, "mmproj-BF16.gguf": b"", "mmproj-F16.gguf": projector}
    with stand_in_hub({"org/m": repository}) as (url, fetched):
        env = hub_environment(url, tmp_path)
        assert run_command("pull", "org/m", "--no-mmproj", env=env).returncode == 0
        assert fetched == ["m-Q8_0.gguf"]
        assert run_command("pull", "org/m", env=env).returncode == 0
        assert fetched == ["m-Q8_0.gguf", "mmproj-F16.gguf"]
    assert sees(serve("-hf", "org/m", model=None, env=env))
    assert not sees(serve("-hf", "org/m", "--no-mmproj", model=None, env=env))


def checkpoint(width, without=None):
    tensors = {name: v for name, v in random_tower(SMALL_TOWER, width) if name != without}
    shard_of = dict.fromkeys(tensors, "second.safetensors") | {"model.decoder": "first.safetensors"}
    return {
        "config.json": json.dumps(checkpoint_config(SMALL_TOWER, width)).encode(),
        "model.safetensors.index.json": json.dumps({"weight_map": shard_of}).encode(),
        "first.safetensors": b"the language model",
        "second.safetensors": save(tensors | {"model.decoder.norm": next(iter(tensors.values()))}),
    }


def test_a_projector_is_built_once_from_the_shard_that_has_the_tower(serve, files, tmp_path):
    model, projector = files
    width = read_projector(projector, 70).width
    flags = "-m", model, "--mmproj-from", "google/g"
    with stand_in_hub({"google/g": checkpoint(width)}) as (url, fetched):
        env = hub_environment(url, tmp_path) | {"XDG_CACHE_HOME": str(tmp_path)}
        assert run_command("pull", *flags, env=env).returncode == 0
    assert "second.safetensors" in fetched and "first.safetensors" not in fetched
    (built,) = tmp_path.glob("denoised/*.gguf")
    assert built.read_bytes() == projector.read_bytes()
    assert sees(serve(*flags, model=None, env=env))


def test_a_checkpoint_that_will_not_do_is_refused_and_leaves_no_file(files, tmp_path):
    lacking = "model.encoder.vision_tower.std_bias"
    repositories = {"o/part": checkpoint(32, without=lacking), "o/gguf": {"m.gguf": b""}}
    with stand_in_hub(repositories) as (url, _):
        env = hub_environment(url, tmp_path) | {"XDG_CACHE_HOME": str(tmp_path)}
        for name, words in ("o/part", f"no tensor {lacking}"), ("o/gguf", "not a DiffusionGemma"):
            done = run_command("pull", "-m", files[0], "--mmproj-from", name, env=env)
            assert done.returncode == 1 and words in done.stderr
    assert not list(tmp_path.glob("denoised/*.[gp]*"))
