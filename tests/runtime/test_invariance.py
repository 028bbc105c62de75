"""With our kernels, a row's numbers are the same to the bit however its step was put together."""

from dataclasses import astuple, replace

import numpy as np
import pytest

from denoised.decoding.prefill import prefill
from denoised.decoding.prompt import Prompt
from denoised.steps.arrays import every_row
from denoised.steps.sampling import SampleSpec
from denoised.steps.segment import Attention, Segment
from harness.backends import bidirectional, loaded, logits_of, some_tokens
from harness.ggufs import blocks
from harness.ggufs.tiny import write_masked
from tests.support import mixes
from tests.support.kernels import each_set
from tests.support.recorded import RANDOM_CANVAS

PROMPT = some_tokens(1088, 288)
WRITERS = {
    "Nemotron": blocks.write_nemotron,
    "Nemotron in F16": lambda path: blocks.write_nemotron(path, quants=["F16", "BF16"]),
    "Nemotron, quantised": lambda path: blocks.write_nemotron(path, quants=["Q8_0", "Q4_0"]),
    "LLaDA2.0": blocks.write_llada2,
    "LLaDA2.2": lambda path: blocks.write_llada2(path, "2.2"),
    "DiffusionGemma": lambda _: RANDOM_CANVAS,
}


@each_set
@pytest.mark.parametrize("name", WRITERS)
def test_neither_the_prefills_chunks_nor_the_threads_change_a_step(tmp_path, ours, name):
    path, block = WRITERS[name](tmp_path / "m.gguf"), 32 if "LLaDA2" in name else 1
    attention = Attention.CANVAS if name == "DiffusionGemma" else Attention.BLOCK
    step = Segment(
        tokens=PROMPT[-32:],
        start=len(PROMPT) - 32,
        kv_length=len(PROMPT),
        attention=attention,
        outputs=every_row(32),
    )

    def logits(chunk, threads):
        with loaded(path, len(PROMPT), 512, threads=threads, cpu_kernels=ours.name) as (
            backend,
            cache,
        ):
            assert backend.is_batch_invariant
            for segment in prefill(Prompt(PROMPT[:-32]), 0, chunk, block):
                backend.run([(cache, segment)])
            return logits_of(backend, cache, step)

    expected = logits(512, threads=1)
    assert np.isfinite(expected).all()
    assert np.array_equal(logits(max(block, 5), threads=2), expected)
    assert np.array_equal(logits(96, threads=5), expected)


@each_set
@pytest.mark.parametrize("name", [name for name in WRITERS if "Nemotron" in name])
def test_verifying_a_draft_gives_the_logits_of_single_tokens(tmp_path, ours, name):
    def verifying(start, count):
        rows, end = every_row(count), start + count
        return Segment(
            tokens=PROMPT[start:end],
            start=start,
            kv_length=end,
            attention=Attention.BLOCK,
            outputs=rows,
            last_visible=rows,
        )

    path = WRITERS[name](tmp_path / "m.gguf")
    with loaded(path, 1024, 512, cpu_kernels=ours.name) as (backend, cache):
        backend.run([(cache, *prefill(Prompt(PROMPT[:500]), 0, 512))])
        together = logits_of(backend, cache, verifying(500, 31))
        singly = [logits_of(backend, cache, verifying(start, 1)) for start in range(500, 531)]
    assert np.array_equal(together, np.concatenate(singly))


@each_set
@pytest.mark.parametrize("family", ["llada", "llada-moe", "diffusion-gemma"])
def test_a_batch_beside_a_request_of_nan_gives_each_its_own_logits(tmp_path, ours, family):
    canvas = family == "diffusion-gemma"
    path = RANDOM_CANVAS if canvas else write_masked(tmp_path / "m.gguf", family)
    alone, together = (
        np.concatenate(
            mixes.logits_in_mixed_steps(path, canvas, 0, together=together, cpu_kernels=ours.name)
        )
        for together in (False, True)
    )
    assert np.isfinite(alone).all() and np.array_equal(alone, together)


@each_set
def test_what_another_request_asks_of_the_sampler_changes_no_sample(tiny_file, ours):
    uniforms = np.linspace(0.1, 0.9, 9, dtype=np.float32)
    own = SampleSpec(temperature=0.7, uniforms=uniforms, confidence=True, candidates=3)
    other = SampleSpec(entropy=True, candidates=40)
    step = bidirectional(PROMPT[:9])
    with loaded(tiny_file, cpu_kernels=ours.name) as (backend, cache):
        (second,) = backend.new_contexts(1, 256)
        work = [(cache, replace(step, sampling=own)), (second, replace(step, sampling=other))]
        alone, together = (backend.run(some)[0].samples for some in (work[:1], work))
        second.free()
    together = replace(together, entropy=alone.entropy)  # which it did not ask for
    assert all(map(np.array_equal, astuple(alone), astuple(together)))


@pytest.mark.parametrize(
    "options", [{"cpu_kernels": "ggml"}, {"repack": False}, {"flash_attn": "off"}]
)
def test_with_any_of_ggmls_kernels_the_engine_is_told_that_rows_may_differ(tmp_path, options):
    path = WRITERS["Nemotron, quantised"](tmp_path / "m.gguf")
    with loaded(path, **options) as (backend, _):
        assert not backend.is_batch_invariant
