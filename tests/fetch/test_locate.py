from denoised.fetch.locate import locate
from denoised.settings import Settings
from harness.server import refusal


def test_a_flag_of_masked_models_keeps_the_starter_and_the_log_names_the_masked_one(serve):
    server = serve("--diffusion-steps", 4, "--dual-cache", model=None)
    assert server.http.get("/v1/models").json()["data"][0]["id"] == "smol-diffusion"
    assert "--diffusion-steps has no effect" in server.log
    assert "--dual-cache has no effect" in server.log
    assert "-m smol-masked" in server.log


def test_the_llama_back_end_refuses_the_starter_and_names_the_masked_one():
    assert "such as -m smol-masked" in refusal("--backend", "llama")


def test_a_file_wins_over_a_short_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("smol-masked", "llada"):
        (tmp_path / name).touch()
        assert locate(Settings(model=name)).resolve() == tmp_path / name
