"""Our graphs against libllama, on the same file."""

import numpy as np
import pytest

from denoised.fetch import smol
from denoised.fetch.starter import ADAPTER, base_folder
from tests.support.backends import full_pass, some_tokens
from tests.support.tiny import write_masked


def assert_parity(path, flash="on", tokens=None, tolerance=0.02):
    tokens = some_tokens(70) if tokens is None else tokens
    ours = full_pass(path, tokens, backend="graph", flash_attn=flash)
    theirs = full_pass(path, tokens, backend="llama", flash_attn=flash)
    assert theirs.std() > 0.5
    # With flash attention the arithmetic is the same. Without, their K/V is F32 and ours F16.
    assert np.abs(ours - theirs).max() < (1e-4 if flash == "on" else tolerance)


@pytest.mark.parametrize("flash", ["on", "off"])
@pytest.mark.parametrize(("quant", "tolerance"), [("F32", 0.02), ("Q8_0", 0.4), ("Q4_0", 0.4)])
def test_llada(tmp_path, quant, tolerance, flash):
    assert_parity(write_masked(tmp_path / "m.gguf", quants=[quant]), flash, tolerance=tolerance)


def test_the_starter(starter_file):
    assert_parity(starter_file, tokens=some_tokens(40, 49152))


def test_the_starter_in_f32_without_flash_attention(tmp_path):
    smol.write_gguf(path := tmp_path / "f32.gguf", base_folder(), ADAPTER, "F32")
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
