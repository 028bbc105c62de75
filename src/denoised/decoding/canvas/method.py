"""Canvas diffusion as a method. It follows DiffusionGemma's sampler in `transformers`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from denoised.decoding.canvas.decoder import CanvasDecoder, CanvasParams
from denoised.decoding.canvas.scorer import CanvasPredictor
from denoised.decoding.infill import InfillDecoder
from denoised.decoding.method import Decoder, Method, Setup, prefill
from denoised.decoding.task import Task
from denoised.errors import InvalidRequest
from denoised.steps.arrays import Ints, every_row
from denoised.steps.sampling import SampleSpec
from denoised.steps.segment import Attention, Segment

_FILE_KEYS = {
    "canvas_length": "diffusion.canvas_length",
    "canvas_steps": "diffusion.eb_max_steps",
    "canvas_t_min": "diffusion.eb_t_min",
    "canvas_t_max": "diffusion.eb_t_max",
    "canvas_entropy_bound": "diffusion.eb_entropy_bound",
    "canvas_stability": "diffusion.eb_stability_threshold",
    "canvas_confidence": "diffusion.eb_confidence_threshold",
}
_BALANCED = {"soft_embeddings": "likeliest", "short_canvas": True}
_EXACT = {"soft_embeddings": "all", "short_canvas": False}
_PRESETS = {"exact": _EXACT, "balanced": _BALANCED, "fast": _BALANCED}


@dataclass(frozen=True)
class CanvasMethod(CanvasParams, Method):
    uses_mask_token = False
    usual_context = 8192
    default_limit = None
    has_narrow_steps = False
    prefix_unit = 1

    @property
    def growth_unit(self) -> int:
        return self.canvas_length

    def for_model(self, metadata: Mapping[str, Any], *, on_gpu: bool) -> Self:
        stored = {name: metadata[key] for name, key in _FILE_KEYS.items() if key in metadata}
        return replace(self, **stored)

    def with_options(self, given: Mapping[str, Any]) -> Self:
        return super().with_options({**_PRESETS.get(given.get("preset", ""), {}), **given})

    @property
    def needs_transposed_table(self) -> bool:
        return self.soft_embeddings == "all"

    def validate(self, step_rows: int) -> None:
        if self.canvas_t_min > self.canvas_t_max:
            raise InvalidRequest(
                f"canvas_t_min: {self.canvas_t_min:g} is above canvas_t_max", param="canvas_t_min"
            )
        if self.canvas_length > step_rows:
            raise InvalidRequest(
                f"canvas_length: this server takes at most {step_rows}, not {self.canvas_length}",
                param="canvas_length",
            )

    def step_rows(self, prefill_chunk: int) -> int:
        return max(self.canvas_length, prefill_chunk)

    def extra_tokens(self, suffix: int, *, may_be_cut: bool) -> int:
        if suffix and self.canvas_length == 1:
            raise InvalidRequest("suffix: a canvas of one slot cannot show it", param="suffix")
        # The suffix needs no room: it is inside the canvas. A cut canvas shifts all later ones.
        return self.canvas_length * may_be_cut

    def largest_step(self, tokens: int, step_rows: int) -> Segment:
        every = every_row(min(tokens, step_rows))
        zeros, start = np.zeros_like(every), tokens - len(every)
        return Segment(
            tokens=zeros,
            start=start,
            kv_length=tokens,
            attention=Attention.CANVAS,
            outputs=every,
            conditioned=True,
        )

    def check_steps(self, text: Ints, outputs: int, mask_token: int) -> list[Segment]:
        start = len(text) - outputs
        rows, spec = every_row(outputs), SampleSpec(soft_embeddings=self.soft_embeddings)
        canvas = Segment(
            tokens=text[start:],
            start=start,
            kv_length=len(text),
            attention=Attention.CANVAS,
            outputs=rows,
            sampling=spec,
        )
        return [
            *prefill(text[:start], 0, len(text)),
            canvas,
            *[replace(canvas, conditioned=True)] * 2,
        ]

    def decoder(self, task: Task, setup: Setup) -> Decoder:
        rng, prefilled = np.random.default_rng(task.seed), setup.prefilled

        def plain(task: Task) -> CanvasDecoder:
            nonlocal prefilled
            known, prefilled = prefilled, len(task.prompt)  # a later hole finds the prompt there
            return CanvasDecoder(task, self, rng, replace(setup, prefilled=known))

        if not len(task.suffix):
            return plain(task)
        largest_hole = self.canvas_length - min(len(task.suffix), self.canvas_length // 2)
        return InfillDecoder(task, plain, largest_hole)

    def predictor(self, task: Task, prefilled: int) -> CanvasPredictor:
        return CanvasPredictor(task, prefilled)

    @property
    def longest_form(self) -> int:
        return self.canvas_length - 2  # the end of the turn, and one token of padding
