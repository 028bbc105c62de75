from pathlib import Path

import pytest

from denoised.errors import StartupError
from denoised.settings.sources import load_settings
from harness.server import refusal

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.toml"))


def from_file(tmp_path, text, encoding="utf-8", flags=None, env=None):
    (path := tmp_path / "c.toml").write_bytes(text.encode(encoding))
    return load_settings({"config": path, **(flags or {})}, env or {})


def test_a_flag_beats_the_environment_which_beats_the_file(tmp_path):
    text = "port = 1\nthreads = 1\nn-ctx = 1\ntemp = 1\nhf_repo = 'a/b'"
    env = {
        "DENOISED_PORT": "2",
        "DENOISED_THREADS": "2",
        "LLAMA_ARG_THREADS": "9",
        "LLAMA_ARG_CTX_SIZE": "4",
    }
    found = from_file(tmp_path, text, flags={"port": "3", "model": "m.gguf"}, env=env)
    assert (found.port, found.threads, found.n_ctx, found.temperature) == (3, 2, 4, 1)
    assert (found.model, found.hf_repo) == (Path("m.gguf"), None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    text = "# é\nmodel = 'C:\\models\\m.gguf'\nfifo_queue = false\n"
    assert from_file(tmp_path, text.replace("\n", "\r\n"), encoding) == from_file(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("memory_limit = 5", "unknown key memory_limit .* did you mean memory_limit_mb"),
        ("port = '80'", "port in .*c.toml: input should be a valid integer"),
        ("threads = true", "threads in .*c.toml: input should be a valid integer"),
        ("[server]\nport = 1", r"has the table \[server\]"),
        ("temp = 1\ntemperature = 2", "are the same option"),
        ("host = localhost", "is not TOML: .*line 1"),
    ],
)
def test_a_bad_file_is_refused_by_key(tmp_path, text, words):
    with pytest.raises(StartupError, match=words):
        from_file(tmp_path, text)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"DENOISED_PROT": "1"}, "did you mean DENOISED_PORT"),
        ({"DENOISED_PORT": "x"}, "DENOISED_PORT: input should"),
    ],
)
def test_a_bad_variable_is_refused_by_name(env, words):
    with pytest.raises(StartupError, match=words):
        load_settings({}, env)


def test_what_kubernetes_injects_is_passed_over():
    injected = {
        "DENOISED_PORT": "tcp://192.0.2.1:8081",
        "DENOISED_SERVICE_HOST": "192.0.2.1",
        "DENOISED_SERVICE_PORT_HTTP": "8081",
        "DENOISED_PORT_8081_TCP_PROTO": "tcp",
        "DENOISED_CANARY_PORT": "tcp://192.0.2.2:80",
    }
    assert load_settings({}, injected) == load_settings({}, {})


def test_llama_servers_variables():
    names = {
        "MODEL": "m",
        "HOST": "::1",
        "PORT": "5",
        "N_PARALLEL": "6",
        "BATCH": "7",
        "UBATCH": "8",
        "FLASH_ATTN": "1",
    }
    found = load_settings({}, {f"LLAMA_ARG_{name}": value for name, value in names.items()})
    assert (found.model.name, found.host, found.port, found.flash_attn) == ("m", "::1", 5, "on")
    assert (found.max_concurrent, found.n_batch, found.n_ubatch) == (6, 7, 8)


@pytest.mark.parametrize("flag", ["-md", "--draft-max", "--model-draft"])
def test_draft_model_flags_are_refused_with_the_reason(flag):
    assert "already writes many at once" in refusal(flag, "4")


@pytest.mark.parametrize("name", ["laptop", "one-24gb-gpu", "shared-host"])
def test_each_example_loads(name):
    (path,) = (each for each in CONFIGS if each.stem == name)
    assert load_settings({}, {"DENOISED_CONFIG": str(path)}).hf_repo
