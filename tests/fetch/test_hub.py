import pytest

from denoised.fetch.catalogue import resolve, suggestion
from denoised.models.description import describe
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
def test_weights_are_told_from_an_importance_matrix(tmp_path, tiny_file, wanted, others):
    files = {wanted: tiny_file.read_bytes(), **dict.fromkeys(others, b"not this")}
    with stand_in_hub({"org/x": files}) as (url, fetched):
        done = run_command("plan", "-hf", "org/x", env=hub_environment(url, tmp_path))
    assert (done.returncode, fetched) == (0, [wanted])


@pytest.mark.parametrize("command", [["serve", "--port", 0], ["check"]])
def test_a_missing_gpu_is_noticed_before_any_download(tmp_path, repositories, command):
    with stand_in_hub(repositories) as (url, fetched):
        env = hub_environment(url, tmp_path / "cache")
        done = run_command(*command, "-hf", "org/tiny", "--require-gpu", env=env)
    assert (done.returncode, fetched) == (1, [])
    assert "there is no GPU to use" in done.stderr


@pytest.mark.parametrize(
    ("stored", "shown"),
    [("Dg_Rc0P1_Patched", "m.gguf"), ("0f" * 20, "m.gguf"), (None, "m.gguf"), ("Dream", "Dream")],
)
def test_the_name_of_a_converters_folder_gives_way_to_the_files(tmp_path, stored, shown):
    assert describe(write_masked(tmp_path / "m.gguf", keys={"general.name": stored})).name == shown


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


def test_a_file_can_be_named(serve, tmp_path, repositories):
    with stand_in_hub(repositories) as (url, fetched):
        name, env = "Q8_0/Tiny-Q8_0-00001-of-00002.gguf", hub_environment(url, tmp_path / "cache")
        serve("-hf", "org/tiny", "--hf-file", name, model=None, env=env)
    assert fetched == [name, name.replace("00001", "00002")]
