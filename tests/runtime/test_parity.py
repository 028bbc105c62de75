"""Our graphs against libllama, on the same file."""

import ctypes
from itertools import product

import llama_cpp
import numpy as np
import pytest
from gguf import GGMLQuantizationType
from structlog.testing import capture_logs

from denoised.errors import StartupError
from denoised.fetch import smol
from denoised.fetch.starter import MASKED_ADAPTER, base_folder, masked_starter_path
from denoised.models.description import describe
from denoised.settings import Settings
from harness.backends import full_pass, loaded, some_tokens
from harness.ggufs.tiny import LAYERS, MASK, write_masked
from harness.tasks import decode, decoder_for, generate_task

FAMILIES = ["llada", "llada-moe", "dream", "rnd1"]
BIASES = {
    f"blk.{i}.attn_{name}.bias": (size,)
    for i in range(LAYERS)
    for name, size in (("q", 64), ("k", 32), ("v", 32))
}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.original_context_length": 32}


def in_each_layer(**shapes):
    return {
        f"blk.{i}.{name}.weight": shape for i in range(LAYERS) for name, shape in shapes.items()
    }


# What differs from the usual tensors, and from the usual keys.
VARIANTS = {
    "biases": (BIASES, {}),
    "tied output": ({"output.weight": None}, {}),
    "no grouping": (
        in_each_layer(attn_k=(64, 64), attn_v=(64, 64)),
        {"attention.head_count_kv": None},
    ),
    "linear rope": ({}, {"rope.scaling.factor": 4.0, "rope.scaling.attn_factor": 1.2}),
    "yarn": ({}, YARN | {"rope.scaling.factor": 4.0}),
    "scaling off": ({}, {"rope.scaling.type": "none", "rope.scaling.factor": 4.0}),
    "stated sizes": (
        {},
        {"rope.dimension_count": 16, "vocab_size": 320, "attention.causal": False},
    ),
}


def write_variant(path, family, shapes, keys, **rest):
    keys = {f"{family}.{key}": value for key, value in keys.items()}
    return write_masked(path / "m.gguf", family, shapes=shapes, keys=keys, **rest)


def assert_parity(path, flash="on", tokens=None, tolerance=0.02):
    tokens = some_tokens(70) if tokens is None else tokens
    # Our kernels round otherwise, and have their own tests.
    ours = full_pass(path, tokens, backend="graph", flash_attn=flash, cpu_kernels="ggml")
    theirs = full_pass(path, tokens, backend="llama", flash_attn=flash)
    assert theirs.std() > 0.5
    errors = np.abs(ours - theirs).max(axis=1)
    if flash == "on":  # the arithmetic is the same
        assert errors.max() < 1e-4
    else:  # their K/V is F32 and ours F16, which may send a row to another expert
        assert np.quantile(errors, 0.9) < tolerance


@pytest.mark.parametrize("flash", ["on", "off"])
@pytest.mark.parametrize(
    ("quants", "tolerance"),
    [(["F32"], 0.02), (["Q8_0"], 0.4), (["Q4_0", "Q5_0", "F16", "Q8_0", "BF16"], 0.4)],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(tmp_path, family, quants, tolerance, flash):
    assert_parity(
        write_variant(tmp_path, family, {}, {}, quants=quants), flash, tolerance=tolerance
    )


@pytest.mark.parametrize(
    ("family", "variant"),
    # llama.cpp's llada-moe has no tied output.
    [pair for pair in product(FAMILIES, VARIANTS) if pair != ("llada-moe", "tied output")],
)
def test_what_real_files_have(tmp_path, family, variant):
    assert_parity(write_variant(tmp_path, family, *VARIANTS[variant]))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_published_quantisation_as_llama_cpp_makes_it(tmp_path, family):
    source, path = write_masked(tmp_path / "f32.gguf", family, width=256), tmp_path / "q4_k_m.gguf"
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(params)) == 0
    kinds = {GGMLQuantizationType(t.kind).name for t in describe(path).file.tensors.values()}
    assert {"Q4_K", "Q6_K"} <= kinds
    assert_parity(path)


def test_heads_that_are_wider_than_the_model(tmp_path):
    shapes = in_each_layer(
        attn_q=(128, 64), attn_k=(64, 64), attn_v=(64, 64), attn_output=(64, 128),
        attn_q_norm=(32,), attn_k_norm=(32,),
    )  # fmt: skip
    keys = {"attention.key_length": 32, "attention.value_length": 32}
    assert_parity(write_variant(tmp_path, "rnd1", shapes, keys))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("key", "flag"), [(True, None), (None, None), (False, None), (True, False)]
)
def test_the_shift_follows_the_flag_then_the_file_then_the_family(tmp_path, family, key, flag):
    model = describe(
        write_masked(tmp_path / "m.gguf", family, keys={"diffusion.shift_logits": key})
    )
    traits = model.traits(model.load_vocabulary(), shifted=flag)
    sources = flag, key, family in ("dream", "rnd1")
    assert traits.shifted == next(each for each in sources if each is not None)
    prompt = some_tokens(9)
    sampler = model.method(Settings(temperature=0)).parameters
    decoder = decoder_for(
        generate_task(prompt=prompt, max_tokens=1, seed=0, parameters=sampler, traits=traits)
    )
    with loaded(model.file.path) as (backend, context):
        decode(decoder, lambda rows: backend.run([(context, rows)])[0])
    logits = full_pass(model.file.path, np.append(prompt, np.int32(MASK)), backend="llama")
    assert decoder.reply.tokens == [logits[9 - traits.shifted].argmax()]


@pytest.mark.parametrize(
    ("family", "shapes", "keys", "named"),
    [
        ("llada", {"blk.0.ffn_up.bias": (96,)}, {}, "blk.0.ffn_up.bias"),
        ("dream", {"output.bias": (320,)}, {}, "output.bias"),
        ("rnd1", {}, {"expert_weights_scale": 2.0}, "rnd1.expert_weights_scale"),
        ("llada", {}, {"rope.scaling.type": "longrope"}, "longrope"),
        (
            "dream",
            in_each_layer(attn_qkv=(128, 64), attn_q=None, attn_k=None, attn_v=None),
            {},
            "attn_qkv",
        ),
    ],
)
def test_what_our_graph_does_not_know_goes_to_llama_with_a_warning(
    tmp_path, family, shapes, keys, named
):
    path = write_variant(tmp_path, family, shapes, keys)
    with capture_logs() as logs, loaded(path) as (backend, _):
        assert backend.name == "llama"
    assert [named in entry["event"] for entry in logs if entry["log_level"] == "warning"] == [True]
    with pytest.raises(StartupError, match=f"{named}.*use --backend llama"):
        full_pass(path, some_tokens(2), backend="graph")


def test_the_masked_starter():
    assert_parity(masked_starter_path(), tokens=some_tokens(40, 49152))


def test_the_masked_starter_in_f32_without_flash_attention(tmp_path):
    smol.write_masked(path := tmp_path / "f32.gguf", base_folder(), MASKED_ADAPTER, "F32")
    tokens = some_tokens(40, 49152)
    ours = full_pass(path, tokens, backend="graph", flash_attn="off")
    on, off = (full_pass(path, tokens, backend="llama", flash_attn=each) for each in ("on", "off"))
    path.unlink()
    # Trained weights magnify F16 rounding, so the yardstick is llama.cpp against itself.
    assert np.abs(ours - off).mean() < 2 * np.abs(on - off).mean() < 0.05 * off.std()


@pytest.mark.parametrize("backend", ["graph", "llama"])
def test_a_split_file_equals_the_whole(tmp_path, tiny_file, backend):
    first = write_masked(tmp_path / "m.gguf", parts=3)
    last = first.with_name("m-00003-of-00003.gguf")
    whole, split = (full_pass(path, some_tokens(9), backend=backend) for path in (tiny_file, last))
    assert np.array_equal(whole, split)


def test_llama_takes_more_passes_for_more_rows_than_it_can_return(tiny_file):
    assert_parity(tiny_file, tokens=some_tokens(600))
