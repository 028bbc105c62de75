"""The graphs of LLaDA2 and Nemotron, against `transformers`, libllama and NumPy."""

from contextlib import closing
from dataclasses import replace

import gguf
import llama_cpp
import numpy as np
import pytest

from denoised.decoding.prefill import prefill
from denoised.decoding.prompt import Prompt
from denoised.errors import StartupError
from denoised.models import experts, llada2, nemotron
from denoised.models.description import describe
from denoised.runtime.graph import ROPE_NEIGHBOURS
from denoised.runtime.store import read_into
from denoised.steps.arrays import every_row
from denoised.steps.segment import Attention, Segment
from harness.backends import loaded, logits_of
from harness.block_parity import BLOCK, RECORDED, TOKENS
from harness.ggufs import blocks
from harness.ggufs.tiny import rewrite, write_masked
from tests.support.kernels import each_attention

with np.load(RECORDED) as recorded:
    EXPECTED = {name: recorded[name].astype(np.float32) for name in ("llada2", "nemotron")}
ROWS = every_row(len(TOKENS))
BY_BLOCK, LAST_BLOCK = ROWS | (BLOCK - 1), np.where(ROWS < 64, ROWS, ROWS[-1]).astype(np.int32)


def logits(path, last_visible, start=0, unit=1, **options):
    """Of the rows from `start` on. Those before are prefilled."""
    with loaded(path, step_rows=128, **options) as (backend, context):
        for segment in prefill(Prompt(TOKENS[:start]), 0, BLOCK, unit):
            backend.run([(context, segment)])
        segment = Segment(
            tokens=TOKENS[start:],
            start=start,
            kv_length=len(TOKENS),
            attention=Attention.BLOCK,
            outputs=ROWS[: len(TOKENS) - start],
            last_visible=last_visible[start:] - start,
        )
        return logits_of(backend, context, segment)


def error(found, expected):
    """Of all but the worst rows: F16 rounding can send a row to another expert."""
    assert expected.std() > 1
    return np.quantile(np.abs(found - expected).max(axis=1), 0.9)


@each_attention
@pytest.mark.parametrize("start", [0, 32, 64])
def test_llada2_equals_transformers(tmp_path, options, start):
    found = logits(blocks.write_llada2(tmp_path / "m.gguf"), BY_BLOCK, start, BLOCK, **options)
    assert error(found, EXPECTED["llada2"][start:]) < 0.05


@each_attention
@pytest.mark.parametrize("start", [0, 45, 64])
@pytest.mark.parametrize("label", ["mistral3", "dream"])
def test_nemotron_equals_transformers(tmp_path, label, options, start):
    found = logits(blocks.write_nemotron(tmp_path / "m.gguf", label), LAST_BLOCK, start, **options)
    assert error(found, EXPECTED["nemotron"][start:]) < 0.05


BREAKS = {
    "no groups": ("llada2", llada2, "best_groups", lambda groups, used, g, scores: scores),
    "neighbours in RoPE": ("llada2", llada2, "ROPE_HALVES", ROPE_NEIGHBOURS),
    "whole heads in RoPE": (
        "llada2",
        llada2,
        "replace",
        lambda rope, dimensions: replace(rope, dimensions=16),
    ),
    "no query scale": ("nemotron", nemotron, "_QUERY_BETA", 0.0),
    "ggml's magnitude": ("nemotron", nemotron, "replace", lambda rope, **_: rope),
    "the other label's RoPE": ("nemotron", nemotron, "_ROPES", {"dream": ROPE_NEIGHBOURS}),
}


@pytest.mark.parametrize("name", BREAKS)
def test_a_wrong_graph_fails_the_comparison(tmp_path, monkeypatch, name):
    family, *change = BREAKS[name]
    monkeypatch.setattr(*change)
    if family == "llada2":
        found = logits(blocks.write_llada2(tmp_path / "m.gguf"), BY_BLOCK)
    else:
        found = logits(blocks.write_nemotron(tmp_path / "m.gguf", "dream"), LAST_BLOCK)
    assert error(found, EXPECTED[family]) > 0.25


def libllama(path, *, by_block):
    options = {"logits_all": True, "flash_attn": True, "n_threads": 1, "verbose": False}
    with closing(llama_cpp.Llama(str(path), **options)) as model:
        llama_cpp.llama_set_causal_attn(model.ctx, not by_block)
        for block in TOKENS.reshape(-1, BLOCK):
            model.eval(block.tolist())
        return model.scores[: len(TOKENS)].copy()


@pytest.mark.parametrize("by_block", [False, True])
def test_llada2_equals_libllamas_bailingmoe2(tmp_path, by_block):
    twin = blocks.write_llada2(tmp_path / "twin.gguf", architecture="bailingmoe2")
    found = logits(blocks.write_llada2(tmp_path / "m.gguf"), BY_BLOCK if by_block else ROWS)
    assert error(found, libllama(twin, by_block=by_block)) < 0.05


def test_nemotron_equals_libllamas_mistral3(tmp_path):
    path = blocks.write_nemotron(tmp_path / "m.gguf")
    assert error(logits(path, ROWS), libllama(path, by_block=False)) < 0.05


def test_llada22_routes_by_block_as_numpy_does(tmp_path, monkeypatch):
    path, seen, mix = blocks.write_llada2(tmp_path / "m.gguf", "2.2"), [], experts.SigmoidRouter.mix

    def watched(router, g, routed_by, x, run):
        def noting(rows, chosen):
            seen.append([g.output(g.contiguous(each)) for each in (routed_by, chosen)])
            return run(rows, chosen)

        return mix(router, g, routed_by, x, noting)

    monkeypatch.setattr(experts.SigmoidRouter, "mix", watched)
    stored = {each.name: each.data for each in gguf.GGUFReader(path).tensors}
    with loaded(path, step_rows=128) as (backend, context):
        backend.run(
            [
                (
                    context,
                    Segment(
                        tokens=TOKENS,
                        start=0,
                        kv_length=96,
                        attention=Attention.BLOCK,
                        outputs=ROWS[-1:],
                        last_visible=BY_BLOCK,
                    ),
                )
            ]
        )
        for layer, tensors in enumerate(seen[-2:], 1):
            x, chosen = (
                np.empty((96, 64), np.float32),
                np.empty((96, blocks.EXPERTS_USED), np.int32),
            )
            for values, tensor in zip((x, chosen), tensors, strict=True):
                read_into(values, tensor)
            scores = 1 / (1 + np.exp(-x @ stored[f"blk.{layer}.ffn_gate_inp.weight"].T))
            scores += stored[f"blk.{layer}.exp_probs_b.bias"]
            unlimited = np.argsort(-scores)[:, : blocks.EXPERTS_USED]
            for block in scores.reshape(-1, BLOCK, blocks.EXPERTS):
                block[:, np.argsort(-block.max(axis=0))[blocks.CAPACITY :]] = -np.inf
            assert np.array_equal(chosen, np.argsort(-scores)[:, : blocks.EXPERTS_USED])
            assert not np.array_equal(chosen, unlimited)


def test_a_block_of_llada22_does_not_depend_on_what_shares_its_step(tmp_path):
    path = blocks.write_llada2(tmp_path / "m.gguf", "2.2")
    assert error(logits(path, BY_BLOCK, 64, BLOCK), logits(path, BY_BLOCK)[64:]) < 0.05


@pytest.mark.parametrize("label", ["mistral3", "dream"])
def test_an_adapter_applies_to_the_rows_of_a_draft_only(tmp_path, monkeypatch, label):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path, plain = (
        blocks.write_nemotron(tmp_path / f"{i}.gguf", each)
        for i, each in enumerate((label, "dream"))
    )
    stored = {each.name: each.data for each in gguf.GGUFReader(plain).tensors}
    changed = {name: stored[name] + each for name, each in blocks.write_adapter(tmp_path).items()}
    expected = [
        logits(each, LAST_BLOCK) for each in (plain, rewrite(plain, tmp_path / "m.gguf", changed))
    ]
    assert error(*expected) > 1
    segment = Segment(
        tokens=TOKENS,
        start=0,
        kv_length=len(TOKENS),
        attention=Attention.BLOCK,
        outputs=ROWS,
        last_visible=LAST_BLOCK,
    )
    with loaded(path, step_rows=256, draft_adapter=tmp_path) as (backend, _):
        contexts = backend.new_contexts(2, 256)
        work = [
            (contexts[drafting], replace(segment, draft_rows=len(TOKENS) * drafting))
            for drafting in (False, True)
        ]
        alone = [logits_of(backend, *each) for each in work]
        together = [output.logits(ROWS) for output in backend.run(work)]
        for context in contexts:
            context.free()
    assert max(map(error, alone + together, expected * 2)) < 0.1


def test_an_adapter_that_cannot_apply_is_refused(tmp_path, monkeypatch, tiny_file):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    blocks.write_adapter(tmp_path)
    narrow = blocks.write_nemotron(tmp_path / "m.gguf", width=32)
    for model, adapter, words in (
        (tiny_file, tmp_path, "which llada cannot do"),
        (narrow, tmp_path, "for another model"),
        (narrow, tmp_path / "none.safetensors", "none.safetensors"),
    ):
        with pytest.raises(StartupError, match=words):
            logits(model, ROWS, draft_adapter=adapter)


def test_each_file_is_taken_for_what_it_is(tmp_path):
    def family(write, *arguments, **options):
        return describe(write(tmp_path / "m.gguf", *arguments, **options)).family.architecture

    assert [family(blocks.write_llada2, f"2.{i}") for i in range(3)] == [
        "LLaDA2.0",
        "LLaDA2.1",
        "LLaDA2.2",
    ]
    mask = {"tokenizer.ggml.mask_token_id": 100}
    large = {"vocabulary": 131072, "width": 16}
    assert family(write_masked, "dream", keys=mask, **large) == "Nemotron-Labs-Diffusion"
    assert (
        family(write_masked, "dream", keys=mask)
        == family(write_masked, "dream", **large)
        == "dream"
    )
    with pytest.raises(StartupError, match="serve it with llama-server"):
        family(write_masked, "mistral3", keys={"tokenizer.ggml.mask_token_id": None}, **large)


@pytest.mark.parametrize(
    ("lacks", "named"),
    [
        ({"keys": {"diffusion.delete_token_id": None}}, "diffusion.delete_token_id"),
        ({"keys": {"llada2.expert_weights_scale": None}}, "expert_weights_scale"),
        ({"keys": {"llada2.expert_gating_func": 1}}, "expert_gating_func"),
        ({"shapes": {"blk.1.exp_probs_b.bias": None}}, "blk.1.exp_probs_b.bias"),
    ],
)
def test_a_file_that_lacks_what_we_need_is_refused_by_name(tmp_path, lacks, named):
    with pytest.raises(StartupError, match=named):
        logits(blocks.write_llada2(tmp_path / "m.gguf", "2.2", **lacks), BY_BLOCK)
