"""DiffusionGemma against what `transformers` computed, in recipes/gemma/record_parity.py."""

from types import SimpleNamespace

import numpy as np
import pytest

from denoised.decoding.canvas.decoder import CanvasDecoder
from denoised.decoding.canvas.parameters import CanvasParameters
from denoised.decoding.decoder import Setup
from denoised.decoding.task import Traits
from denoised.models import diffusion_gemma
from denoised.models.experts import Router
from denoised.runtime import sampler_graph, soft_embeddings, weights
from denoised.steps.segment import Attention, Segment
from harness.backends import loaded
from harness.tasks import decode, generate_task
from tests.support.kernels import each_attention
from tests.support.recorded import EXPECTED, RANDOM_CANVAS, replay

TOLERANCE = 0.03  # the logits spread by about 1.5; our K/V and GELU are F16


def worst_error(step_rows=32, **options):
    """Self-conditioning feeds rounding back, so from a canvas's third step the usual row counts."""
    errors = np.abs(replay(step_rows, **options) - EXPECTED.logits).max(axis=-1)
    by_step = errors.reshape(2, EXPECTED.steps, -1)
    return max(by_step[:, :2].max(), np.median(by_step, axis=-1).max())


@each_attention
@pytest.mark.parametrize("step_rows", [12, 100, 240])
def test_logits_of_every_step_of_two_canvases(step_rows, options):
    assert worst_error(step_rows, **options) < TOLERANCE


def test_the_transposed_embeddings_may_come_in_several_pieces(monkeypatch):
    monkeypatch.setattr(soft_embeddings, "PIECE_TOKENS", 100)
    monkeypatch.setattr(soft_embeddings, "_TOKENS_AT_ONCE", 30)
    assert worst_error() < TOLERANCE


def test_a_sum_over_the_likeliest_tokens_nears_the_full_product(monkeypatch):
    errors = []
    for count in (1, 32, 288):
        monkeypatch.setattr(sampler_graph, "LIKELIEST", count)
        errors.append(worst_error(soft="likeliest"))
    assert errors[0] > errors[1] > TOLERANCE > errors[2]


def test_a_transposed_table_in_bf16_is_close_to_one_in_f16(monkeypatch):
    monkeypatch.setattr(soft_embeddings, "F16", soft_embeddings.BF16)
    assert worst_error() < 3 * TOLERANCE


def swap_tensors(first, second):
    def sabotage(patch):
        plain, other = weights.Weights.vector, {first: second, second: first}

        def vector(self, name, *rest):
            return plain(self, name[:6] + other.get(name[6:], name[6:]), *rest)

        patch.setattr(weights.Weights, "vector", vector)

    return sabotage


def widen_the_window(patch):
    plain = Segment.first_visible
    patch.setattr(Segment, "first_visible", lambda self, window: plain(self, window and window + 1))


def route_by_the_experts_input(patch):
    plain = Router.mix
    patch.setattr(Router, "mix", lambda self, g, _, x, experts: plain(self, g, x, x, experts))


def turn_every_pair(patch):
    plain = diffusion_gemma.Rope
    patch.setattr(diffusion_gemma, "Rope", lambda mode, base, divisors: plain(mode=mode, base=base))


def forget_self_conditioning(patch):
    plain = soft_embeddings.TransposedTable.product
    patch.setattr(
        soft_embeddings.TransposedTable, "product", lambda self, g, p: g.scale(plain(self, g, p), 0)
    )


@pytest.mark.parametrize(
    "sabotage",
    [
        swap_tensors("layer_output_scale.weight", "enc_layer_output_scale.weight"),
        swap_tensors("post_ffw_norm_1.weight", "post_ffw_norm_2.weight"),
        swap_tensors("attn_q_norm.weight", "attn_k_norm.weight"),
        widen_the_window,
        route_by_the_experts_input,
        turn_every_pair,
        forget_self_conditioning,
    ],
)
def test_the_comparison_notices_a_broken_graph(monkeypatch, sabotage):
    sabotage(monkeypatch)
    assert worst_error() > 5 * TOLERANCE


def decoder_with_the_recorded_draws():
    noise, uniforms = iter(EXPECTED.noise.astype(np.int32)), iter(EXPECTED.uniforms)
    rng = SimpleNamespace(integers=lambda *_: next(noise), random=lambda *_: next(uniforms))
    sampler = CanvasParameters(
        canvas_length=12,
        canvas_steps=int(EXPECTED.steps),
        canvas_entropy_bound=float(EXPECTED.entropy_bound),
    )
    traits = Traits(vocabulary_size=288, end_tokens=frozenset(), step_rows=100)
    return CanvasDecoder(
        generate_task(
            prompt=EXPECTED.prompt.astype(np.int32),
            max_tokens=24,
            seed=0,
            parameters=sampler,
            traits=traits,
        ),
        Setup(),
        rng,
    )


def test_the_sampler_makes_the_same_choices_from_the_same_draws():
    decoder, logits = decoder_with_the_recorded_draws(), iter(EXPECTED.logits)
    offered = decode(decoder, lambda segment: (next(logits)) if len(segment.outputs) else None)
    canvases = np.array(
        [segment.tokens for segment in offered if segment.attention is Attention.CANVAS]
    )
    assert np.array_equal(canvases, EXPECTED.canvases)
    assert 1 < (canvases[1] != EXPECTED.noise[1]).sum() < 12  # some were accepted, and some not
    assert decoder.reply.tokens == EXPECTED.reply.tolist()
    encoded = [segment.tokens for segment in offered if segment.attention is Attention.CAUSAL]
    assert np.concatenate(encoded).tolist() == [*EXPECTED.prompt, *EXPECTED.reply[:12]]


def test_a_sliding_layer_keeps_only_its_window():
    with loaded(RANDOM_CANVAS) as (backend, cache):
        context = backend.footprint(4096).context
    global_row_bytes = 2 * cache.layout.row_width(window=0)
    assert [layer.window for layer in cache.layout.layers].count(0) == 2 < len(cache.layout.layers)
    assert (context.at(4096) - context.at(1024)).total() == 3072 * global_row_bytes
