import pytest

from denoised.fetch.catalogue import resolve, suggestion
from tests.support.hub import hub_environment, stand_in_hub
from tests.support.server import refusal
from tests.support.tiny import write_masked


@pytest.fixture
def repositories(tmp_path, tiny_file):
    write_masked(tmp_path / "Tiny-Q8_0.gguf", parts=2)
    split = {f"Q8_0/{part.name}": part.read_bytes() for part in sorted(tmp_path.glob("Tiny-*"))}
    others = dict.fromkeys(["Tiny.IQ4_K_M.gguf", "mmproj-Q4_K_M.gguf", "README.md"], b"not this")
    files = {"Tiny.q4_k_m.gguf": tiny_file.read_bytes(), **split, **others}
    return {"org/tiny": files, "mradermacher/LLaDA-8B-Instruct-GGUF": files}


def test_a_split_quant_is_downloaded_and_later_served_without_the_hub(
    serve, tmp_path, repositories
):
    with stand_in_hub(repositories) as (url, fetched):
        env = hub_environment(url, tmp_path / "cache") | {"TQDM_POSITION": "-1"}
        online = serve("-hf", "org/tiny:q8_0", model=None, env=env)
    assert fetched == [f"Q8_0/Tiny-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    assert "100%" in online.log
    offline = serve("-hf", "org/tiny:Q8_0", model=None, env=env)
    assert offline.complete(max_tokens=2).status_code == 200


def test_a_short_name_takes_only_its_usual_quant(serve, tmp_path, repositories):
    with stand_in_hub(repositories) as (url, fetched):
        serve("-hf", "llada", model=None, env=hub_environment(url, tmp_path / "cache"))
    assert fetched == ["Tiny.q4_k_m.gguf"]


def test_what_cannot_be_had_is_explained(tmp_path, repositories):
    with stand_in_hub(repositories) as (url, _):
        env = hub_environment(url, tmp_path / "cache")
        assert "Q8_0, q4_k_m" in refusal("-hf", "org/tiny:Q2_K", env=env)
        assert "no repository org/none" in refusal("-hf", "org/none", env=env)
        assert "the short names are diffusiongemma" in refusal("-hf", "lada", env=env)
    assert "cannot download org/tiny" in refusal("-hf", "org/tiny", env=env)


def test_a_short_name_takes_another_quant():
    assert resolve("DiffusionGemma:Q8_0") == ("unsloth/diffusiongemma-26B-A4B-it-GGUF", "Q8_0")


def test_the_suggestion_follows_the_machine():
    assert "-hf diffusiongemma" in suggestion(24 << 30, 16 << 30)
    assert "-hf llada-moe" in suggestion(0, 16 << 30)
