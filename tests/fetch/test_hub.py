import pytest
from huggingface_hub import constants

from denoised.cli.check.command import check_model
from denoised.errors import StartupError
from denoised.fetch.catalogue import resolve, suggestion
from denoised.fetch.locate import locate
from denoised.fetch.options import FetchOptions
from denoised.models.description import describe
from denoised.settings import Settings
from harness.ggufs.tiny import write_masked
from harness.server import refusal, run_command
from tests.support.hub import hub_environment, stand_in_hub


@pytest.fixture
def repositories(tmp_path, tiny_file):
    write_masked(tmp_path / "Tiny-Q8_0.gguf", parts=2)
    split = {f"Q8_0/{part.name}": part.read_bytes() for part in sorted(tmp_path.glob("Tiny-*"))}
    others = dict.fromkeys(["Tiny.IQ4_K_M.gguf", "mmproj-Q4_K_M.gguf", "README.md"], b"not this")
    files = {"Tiny.q4_k_m.gguf": tiny_file.read_bytes(), **split, **others}
    return {"org/tiny": files, "mradermacher/LLaDA-8B-Instruct-GGUF": files}


def test_a_split_quant_is_downloaded_and_served_and_later_found_without_the_hub(
    serve, hub_here, tmp_path, repositories
):
    with hub_here(repositories) as fetched:
        env = hub_environment(constants.ENDPOINT, tmp_path) | {"TQDM_POSITION": "-1"}
        server = serve("-hf", "org/tiny:q8_0", model=None, env=env)
    assert fetched == [f"Q8_0/Tiny-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    assert "100%" in server.log
    assert server.complete(max_tokens=2).status_code == 200
    cached = locate(Settings(hf_repo="org/tiny:Q8_0"))
    assert str(cached) == server.http.get("/props").json()["model_path"]


def test_a_short_name_takes_only_its_usual_quant(hub_here, repositories, tiny_file):
    with hub_here(repositories) as fetched:
        path = locate(Settings(hf_repo="llada"))
    assert fetched == ["Tiny.q4_k_m.gguf"]
    assert path.read_bytes() == tiny_file.read_bytes()


@pytest.mark.parametrize(
    ("wanted", "others"),
    [
        ("x-q4_k_m-imat.gguf", ["x-q8_0.gguf", "x-iq4_k_m-imat.gguf"]),
        ("x-Q4_K_M-imatrix.gguf", ["x-imatrix.gguf", "x-Q8_0.gguf"]),
        ("x_Q4_K_M_imat.gguf", ["x_Q8_0.gguf"]),
        ("x.Q4_K_M.gguf", ["x.Q4_K_M.imatrix.gguf"]),
        ("imatrix/x-Q4_K_M.gguf", ["x-Q8_0.gguf"]),
        (
            "only.gguf",
            ["x.imatrix.gguf", "x-f16-imatrix.gguf", "imatrix_x.gguf", "mmproj-F16.gguf"],
        ),
    ],
)
def test_weights_are_told_from_an_importance_matrix(hub_here, tmp_path, wanted, others):
    files = {wanted: b"the weights", **dict.fromkeys(others, b"not this")}
    with hub_here({"org/x": files}) as fetched:
        path = locate(Settings(hf_repo="org/x"), FetchOptions(headers_into=tmp_path))
    assert (fetched, path.read_bytes()) == ([wanted], b"the weights")


def test_a_server_notices_a_missing_gpu_before_any_download(tmp_path, repositories):
    with stand_in_hub(repositories) as (url, fetched):
        env = hub_environment(url, tmp_path / "cache")
        done = run_command("serve", "--port", 0, "-hf", "org/tiny", "--require-gpu", env=env)
    assert (done.returncode, fetched) == (1, [])
    assert "there is no GPU to use" in done.stderr


def test_a_check_notices_a_missing_gpu_before_any_download(hub_here, repositories):
    # Another test may have given this process a device, so none is chosen.
    settings = Settings(hf_repo="org/tiny", require_gpu=True, device=["none"])
    with hub_here(repositories) as fetched, pytest.raises(StartupError, match="no GPU to use"):
        check_model(settings)
    assert fetched == []


@pytest.mark.parametrize(
    ("stored", "shown"),
    [("Dg_Rc0P1_Patched", "m.gguf"), ("0f" * 20, "m.gguf"), (None, "m.gguf"), ("Dream", "Dream")],
)
def test_the_name_of_a_converters_folder_gives_way_to_the_files(tmp_path, stored, shown):
    assert describe(write_masked(tmp_path / "m.gguf", keys={"general.name": stored})).name == shown


def test_what_cannot_be_had_is_explained(hub_here, repositories):
    def reason(name):
        with pytest.raises(StartupError) as refused:
            locate(Settings(hf_repo=name))
        return str(refused.value)

    with hub_here(repositories):
        assert "Q8_0, q4_k_m" in reason("org/tiny:Q2_K")
        assert "no repository org/none" in reason("org/none")
        assert "the short names are diffusiongemma" in reason("lada")
    assert "cannot download org/tiny" in reason("org/tiny")


@pytest.mark.parametrize("only_headers", [False, True])
def test_a_gated_repository_asks_for_a_token(hub_here, tmp_path, only_headers):
    options = FetchOptions(headers_into=tmp_path if only_headers else None)
    with hub_here({"gated/x": {"x.gguf": b"x"}}), pytest.raises(StartupError, match="HF_TOKEN"):
        locate(Settings(hf_repo="gated/x"), options)


def test_a_server_that_cannot_get_its_model_says_so_in_one_line():
    assert "the short names are diffusiongemma" in refusal("-hf", "lada")


def test_a_short_name_takes_another_quant():
    assert resolve("DiffusionGemma:Q8_0") == ("unsloth/diffusiongemma-26B-A4B-it-GGUF", "Q8_0")


def test_the_suggestion_follows_the_machine():
    assert "-hf diffusiongemma" in suggestion(24 << 30, 16 << 30)
    assert "-hf llada-moe" in suggestion(0, 16 << 30)


def test_a_file_can_be_named(hub_here, repositories):
    name = "Q8_0/Tiny-Q8_0-00001-of-00002.gguf"
    with hub_here(repositories) as fetched:
        path = locate(Settings(hf_repo="org/tiny", hf_file=name))
    assert fetched == [name, name.replace("00001", "00002")]
    assert describe(path).file.architecture == "llada"
