"""Every step's logits on the GPU, against the CPU's, libllama's and those of `transformers`."""

from dataclasses import replace

import numpy as np
import pytest

from denoised.decoding.canvas.parameters import CanvasParameters
from denoised.decoding.masked.parameters import MaskedParameters
from denoised.decoding.task import Penalties, Traits
from denoised.models import llada
from denoised.models.description import describe
from denoised.runtime.graph import ROPE_HALVES
from denoised.settings.decoding import DecodingOptions
from denoised.steps.sampling import sample
from denoised.steps.segment import Attention
from harness.backends import full_pass, loaded, some_tokens
from harness.ggufs import blocks, gemma, published
from harness.ggufs.gemma_layout import Sizes
from harness.ggufs.tiny import MASK, write_masked
from harness.tasks import decoder_for, generate_task
from tests.support import mixes
from tests.support.recorded import EXPECTED, RANDOM_CANVAS, replay

MASKED = ["llada", "llada-moe", "dream", "rnd1"]
DENSE, CANVAS = ["llada", "dream", "mistral3"], "diffusion-gemma"
BLOCK = ["2.0", "2.2", "mistral3"]
PLACEMENTS = {
    "full": {"n_gpu_layers": 99},
    "no flash": {"n_gpu_layers": 99, "flash_attn": "off"},
    "partial": {"n_gpu_layers": 2},
    "experts on the host": {"n_gpu_layers": 99, "cpu_moe": True},
}
# A row's error is a share of its spread, and unrelated logits give 1.4. These bound the median row
# of a whole run, and that of its worst step. Quantised products round their input to 8 bits.
TOLERANCE, QUANTISED_TOLERANCE = 0.02, 0.05
# Rounding may send a row to another expert, and a step may have only that row.
WORST_DENSE, WORST_WITH_EXPERTS = 0.1, 0.35


def row_errors(found, expected):
    return (found - expected).std(axis=-1) / expected.std(axis=-1)


@pytest.fixture
def assert_close(record_property):
    def check(steps, family, tolerance=TOLERANCE):
        usual, worst = np.median(np.concatenate(steps)), np.max(list(map(np.median, steps)))
        record_property("median row", f"{usual:.4f}")
        record_property("worst step", f"{worst:.4f}")
        assert usual < tolerance
        assert worst < (WORST_DENSE if family in DENSE else WORST_WITH_EXPERTS)

    return check


def tasks(model):
    family, size = model.file.architecture, len(model.file.metadata["tokenizer.ggml.tokens"])
    parameters = model.family.method.parameters
    if parameters.shape.attention is Attention.BLOCK:
        yield from block_tasks(parameters, size)
        return
    canvas = family == CANVAS
    traits = Traits(
        vocabulary_size=size,
        end_tokens=frozenset(),
        mask_token=-1 if canvas else MASK,
        shifted=family in ("dream", "rnd1"),
        step_rows=40 * canvas,
    )
    for seed, length in enumerate((5, 37, 330 if canvas else 101)):  # 330 wraps a sliding layer
        masked = MaskedParameters(
            temperature=0.8 * seed, top_p=1 - 0.1 * seed, block_length=4, tail_length=24
        )
        sampler = CanvasParameters(canvas_length=16, canvas_steps=3) if canvas else masked
        penalties = Penalties(repetition=1.2, bias={9: 2.0}) if seed == 1 else Penalties()
        prompt = some_tokens(length, size, seed)
        yield generate_task(
            prompt=prompt,
            max_tokens=32 if canvas else 8,
            seed=seed,
            parameters=sampler,
            traits=traits,
            penalties=penalties,
            top_logprobs=3,
        )


def block_tasks(parameters, size):
    traits = Traits(vocabulary_size=size, end_tokens=frozenset(), mask_token=MASK, step_rows=64)
    for seed, length in enumerate((5, 37, 101)):
        options = {
            "temperature": 0.8 * seed,
            "block_steps": 2,
            "edit_threshold": 1,
            "draft_length": 3 + seed,
        }
        speculates = parameters.shape.is_causal and seed > 0
        own = DecodingOptions(**options, self_speculation=speculates).applied_to(parameters)
        limit = 4 if speculates else 40
        yield generate_task(
            prompt=some_tokens(length, size, seed),
            max_tokens=limit,
            seed=seed,
            parameters=own,
            traits=traits,
            top_logprobs=3,
        )


def errors_of_each_step(path, placement, **options):
    """Three requests share each step. The CPU's choices lead both, so a tie cannot part them."""
    errors, agreements = [], []
    usual = {"tokens": 512, "step_rows": 40, "threads": 1, "max_concurrent": 16} | options
    with loaded(path, **usual) as (cpu, _), loaded(path, **usual, **placement) as (gpu, _):
        assert gpu.placement.gpus and not cpu.placement.gpus
        decoders = [decoder_for(task).steps() for task in tasks(describe(path))]
        pairs = zip(cpu.new_contexts(3, 512), gpu.new_contexts(3, 512), strict=True)
        contexts = dict(zip(decoders, pairs, strict=True))
        offered = {each: next(each) for each in decoders}
        while offered:
            outputs = [
                backend.run([(contexts[each][side], offered[each]) for each in offered])
                for side, backend in enumerate((cpu, gpu))
            ]
            for (each, segment), plain, found in zip(list(offered.items()), *outputs, strict=True):
                if segment.sampling:
                    logits = found.logits(every := np.arange(len(segment.outputs)))
                    errors.append(row_errors(logits, plain.logits(every)))
                    own, numpys = found.samples, sample(logits, segment.sampling)
                    agreements.extend((own.drawn == numpys.drawn) & (own.best == numpys.best))
                try:
                    offered[each] = each.send(plain)
                except StopIteration:
                    del offered[each]
        for pair in contexts.values():
            for context in pair:
                context.free()
    assert np.mean(agreements) > 0.98, "the GPU samples otherwise than NumPy"
    return errors


def cases(quick):
    for family in [*MASKED, CANVAS]:
        for placement in PLACEMENTS:
            if placement != "experts on the host" or family not in DENSE:
                marks = [pytest.mark.quick] if placement in quick else []
                yield pytest.param(family, placement, marks=marks)


@pytest.mark.parametrize(("family", "placement"), list(cases(quick=("full", "partial"))))
def test_every_step_equals_the_cpus(tmp_path, assert_close, family, placement):
    path = RANDOM_CANVAS if family == CANVAS else write_masked(tmp_path / "m.gguf", family)
    assert_close(errors_of_each_step(path, PLACEMENTS[placement]), family)


@pytest.mark.parametrize(
    "placement",
    [pytest.param(each, marks=[pytest.mark.quick] * (each == "full")) for each in PLACEMENTS],
)
@pytest.mark.parametrize("kind", BLOCK)
def test_every_step_of_a_block_model_equals_the_cpus(
    tmp_path, monkeypatch, assert_close, kind, placement
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    write, options = blocks.write_llada2, {}
    if kind == "mistral3":
        write, options = blocks.write_nemotron, {"draft_adapter": tmp_path}
        blocks.write_adapter(tmp_path)
    path = write(tmp_path / "m.gguf", kind)
    assert_close(errors_of_each_step(path, PLACEMENTS[placement], step_rows=256, **options), kind)


def write_narrow(path, family):
    """The published types and head sizes, which choose other kernels, on a small body."""
    if family == CANVAS:
        sizes = Sizes(512, 4096, 16, 256, 96, (True, False), 16, 8, 4, global_kv_heads=1)
        gemma.write(path, replace(sizes, experts=16, expert_inner=96))
        return path
    (model,) = (each for each in published.MASKED.values() if each.architecture == family)
    heads = {"heads": 4, "kv_heads": 4 if model.kv_heads == model.heads else 1}
    small = replace(model, vocabulary=512, layers=2, width=512, inner=256, **heads)
    return published.write_masked(path, replace(small, experts=min(model.experts, 16)))


@pytest.mark.parametrize(("family", "placement"), list(cases(quick=())))
def test_every_step_equals_the_cpus_in_the_published_types(
    tmp_path, assert_close, family, placement
):
    path = write_narrow(tmp_path / "m.gguf", family)
    assert_close(errors_of_each_step(path, PLACEMENTS[placement]), family, QUANTISED_TOLERANCE)


@pytest.mark.parametrize("family", MASKED)
def test_a_full_pass_equals_libllamas_on_the_same_gpu(tmp_path, assert_close, family):
    path, tokens = write_narrow(tmp_path / "m.gguf", family), some_tokens(70)
    ours, theirs = (
        full_pass(path, tokens, backend=backend, n_gpu_layers=99) for backend in ("graph", "llama")
    )
    assert_close([row_errors(ours, theirs)], family, QUANTISED_TOLERANCE)


@pytest.mark.parametrize("flash", ["auto", "off"])
def test_diffusiongemma_equals_transformers(assert_close, flash):
    steps = row_errors(replay(n_gpu_layers=99, flash_attn=flash), EXPECTED.logits)
    assert_close(steps, CANVAS)


def test_the_tolerance_notices_a_wrong_graph(tiny_file, monkeypatch):
    expected = full_pass(tiny_file, tokens := some_tokens(40))
    monkeypatch.setattr(llada, "ROPE_NEIGHBOURS", ROPE_HALVES)
    found = full_pass(tiny_file, tokens, n_gpu_layers=99)
    assert np.median(row_errors(found, expected)) > WORST_DENSE


@pytest.mark.quick
@pytest.mark.parametrize("family", ["llada", CANVAS])
def test_no_request_sees_another_or_the_padding(tmp_path, assert_close, family):
    path = mixes.write_with_nan_padding(tmp_path / "m.gguf", canvas := family == CANVAS)
    alone = mixes.logits_in_mixed_steps(path, canvas, 1, together=False, steps=6)
    shared = mixes.logits_in_mixed_steps(path, canvas, 1, together=True, steps=6, n_gpu_layers=99)
    assert_close([row_errors(*pair) for pair in zip(shared, alone, strict=True)], family)
