"""Each mistake at start-up gets one line that says what to do, and a non-zero exit."""

import socket

import pytest

from scripts.ggufs.tiny import write_masked
from scripts.support.server import refusal, run_command


def test_a_missing_file(tmp_path):
    assert "No such file or directory; give a GGUF file" in refusal("-m", tmp_path / "none.gguf")


def test_a_file_that_is_no_gguf(tmp_path):
    (path := tmp_path / "page.gguf").write_text("<html>")
    assert "is not a GGUF file; download" in refusal("-m", path)


@pytest.mark.parametrize("kept", [100, -100])
def test_a_truncated_file(tmp_path, tiny_file, kept):
    (path := tmp_path / "cut.gguf").write_bytes(tiny_file.read_bytes()[:kept])
    line = refusal("-m", path)
    assert "is truncated" in line
    assert "download it again" in line


def test_a_missing_part(tmp_path):
    first = write_masked(tmp_path / "m.gguf", parts=2)
    first.with_name("m-00002-of-00002.gguf").unlink()
    assert "m-00002-of-00002.gguf" in refusal("-m", first)


@pytest.mark.parametrize(
    ("architecture", "words"),
    [("llama", "not a diffusion model"), ("llada9", "unknown architecture")],
)
def test_another_architecture(tmp_path, architecture, words):
    line = refusal("-m", write_masked(tmp_path / "m.gguf", architecture))
    assert words in line
    assert "llada-moe" in line


def test_a_port_in_use(tiny_file):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        line = refusal("-m", tiny_file, "--port", taken.getsockname()[1])
    assert "is in use; choose another with --port" in line


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--prot", "1"], "unknown flag --prot; did you mean --port?"),
        (["--top-p", "high"], "--top-p: input should be a valid number"),
        (["--backend", "cuda"], "'auto', 'graph' or 'llama'"),
        (["--threads"], "expected one argument"),
        (["model.gguf"], "name a model with -m"),
        (["-m", "a", "-hf", "b/c"], "give one of them"),
    ],
)
def test_a_bad_flag(flags, words):
    assert words in refusal(*flags)


def test_help_lists_the_flags():
    result = run_command("serve", "--help")
    assert result.returncode == 0
    assert "--flash-attn" in result.stdout
