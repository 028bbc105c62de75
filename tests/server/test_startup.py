"""Each mistake at start-up gets one line that says what to do, and a non-zero exit."""

import socket

import pytest

from denoised.errors import StartupError
from denoised.models.description import describe
from denoised.runtime.gguf_file import read_gguf
from harness.ggufs import blocks
from harness.ggufs.tiny import rewrite, write_masked
from harness.server import refusal, run_command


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


def test_a_key_of_the_wrong_type(tmp_path):
    path = write_masked(tmp_path / "m.gguf", keys={"llada.rope.freq_base": "5000"})
    assert "llada.rope.freq_base is a string, and must be a number" in refusal("-m", path)


@pytest.mark.parametrize("family", ["llada-moe", "canvas", "llada2", "nemotron"])
def test_each_key_that_a_family_reads_has_its_type_checked(tmp_path, toy_file, family):
    source = {
        "llada-moe": lambda path: write_masked(path, "llada-moe"),
        "canvas": lambda path: toy_file,
        "llada2": lambda path: blocks.write_llada2(path, "2.2"),
        "nemotron": lambda path: blocks.write_nemotron(path, "mistral3"),
    }[family](tmp_path / "sound.gguf")
    for index, (key, value) in enumerate(read_gguf(source).metadata.items()):
        if not key.startswith("general.") and not key.endswith("vocab_size"):
            wrong = 1 if isinstance(value, str) else "1"
            with pytest.raises(StartupError, match=f"{key} is a .*, and must be"):
                read_gguf(rewrite(source, tmp_path / f"{index}.gguf", keys={key: wrong}))


@pytest.mark.parametrize(("family", "context"), [("llada", 4096), ("dream", 2048)])
def test_dream_has_its_trained_context_and_not_its_files(tmp_path, family, context):
    assert describe(write_masked(tmp_path / "m.gguf", family)).context_length == context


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
        (["a.gguf", "b.gguf"], "name a model with -m"),
        (["-m", "a", "-hf", "b/c"], "give one of them"),
    ],
)
def test_a_bad_flag(flags, words):
    assert words in refusal(*flags)


def test_help_lists_the_flags():
    result = run_command("serve", "--help")
    assert result.returncode == 0
    assert "--flash-attn" in result.stdout
