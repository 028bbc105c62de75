"""The questions of `denoised check`, on real weights."""

import gguf
import numpy as np
import pytest

from denoised.fetch.locate import locate
from denoised.settings import Settings
from harness.ggufs.tiny import rewrite
from harness.server import run_command

pytestmark = pytest.mark.slow


def test_the_starter_answers_sensibly(starter_file):
    done = run_command("check", "-m", starter_file)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "The model answers sensibly." in done.stdout
    assert 'get_weather({"city": "Tokyo"})' in done.stdout


def assert_fails_only_by_its_answers(*arguments):
    done = run_command("check", *arguments)
    assert "Logits against" in done.stdout and "MISMATCH" not in done.stdout
    assert (done.returncode, "does NOT answer sensibly" in done.stdout) == (1, True)


def test_a_file_with_a_spoiled_tensor_fails(starter_file, tmp_path):
    (norm,) = (t for t in gguf.GGUFReader(starter_file).tensors if t.name == "output_norm.weight")
    signs = np.random.default_rng(0).choice(np.float32([-1, 1]), len(norm.data))
    path = rewrite(starter_file, tmp_path / "m.gguf", {norm.name: norm.data * signs})
    assert_fails_only_by_its_answers("-m", path)


def test_a_file_with_the_wrong_shift_fails(tmp_path):
    source = locate(Settings(model="smol-masked"))
    path = rewrite(source, tmp_path / "m.gguf", keys={"diffusion.shift_logits": False})
    assert_fails_only_by_its_answers("-m", path, "-c", 512)
