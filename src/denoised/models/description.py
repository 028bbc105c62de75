"""What the header of a file says about the model in it."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from denoised.decoding.task import CanvasSampler, Sampler, Traits
from denoised.errors import StartupError
from denoised.models import diffusion_gemma, dream, llada, llada_moe, rnd1
from denoised.models.family import Family
from denoised.models.hyperparameters import Hyperparameters
from denoised.runtime.gguf_file import GgufFile, read_gguf
from denoised.runtime.vocabulary import Vocabulary
from denoised.settings import Settings
from denoised.settings.admission import LONGEST_CONTEXT, USUAL_POOL_SIZE

FAMILIES = {
    module.FAMILY.architecture: module.FAMILY
    for module in (diffusion_gemma, llada, llada_moe, dream, rnd1)
}

# A CPU pays for each row of a step, so narrow windows win. On a GPU rows are nearly free.
_ON_CPU: dict[str, Any] = {
    "fast_block_length": 16,
    "tail_length": 24,
    "window_length": 4,
    "cheap_rows": 16,
    "when_crowded": {"window_length": 2, "tail_length": 8},
}
# The converter names a model after the folder that it was in: a working title, or a hub revision.
_NO_NAME = re.compile(r"|dg[ _-]rc\d.*|[0-9a-f]{40}", re.IGNORECASE)
_USUAL_CHUNK, _LARGEST_CHUNK = 512, 4096
_CANVAS_KEYS = {
    "canvas_length": "diffusion.canvas_length",
    "canvas_steps": "diffusion.eb_max_steps",
    "canvas_t_min": "diffusion.eb_t_min",
    "canvas_t_max": "diffusion.eb_t_max",
    "canvas_entropy_bound": "diffusion.eb_entropy_bound",
    "canvas_stability": "diffusion.eb_stability_threshold",
    "canvas_confidence": "diffusion.eb_confidence_threshold",
}


@dataclass(frozen=True)
class Description:
    file: GgufFile
    family: Family

    @property
    def name(self) -> str:
        stored = str(self.file.metadata.get("general.name", ""))
        return self.file.path.name if _NO_NAME.fullmatch(stored) else stored

    @cached_property
    def layers(self) -> int:
        return Hyperparameters(self.file).layers

    @cached_property
    def context_length(self) -> int:
        return min(Hyperparameters(self.file).count("context_length"), LONGEST_CONTEXT)

    @property
    def has_experts(self) -> bool:
        return any("_exps." in name for name in self.file.tensors)

    @property
    def chat_template(self) -> str | None:
        return self.file.metadata.get("tokenizer.chat_template")

    def load_vocabulary(self) -> Vocabulary:
        return Vocabulary(self.file.path, self.family.vocabulary_as or self.file.architecture)

    def sampler(self, *, on_gpu: bool) -> Sampler:
        sampler, metadata = self.family.sampler, self.file.metadata
        if isinstance(sampler, CanvasSampler):
            return replace(
                sampler, **{n: metadata[k] for n, k in _CANVAS_KEYS.items() if k in metadata}
            )
        if on_gpu:
            return sampler
        return replace(sampler, **_ON_CPU)

    def step_rows(self, settings: Settings) -> int:
        """The most rows in a step of a canvas model. A masked model has no bound, and gets 0."""
        sampler = self.sampler(on_gpu=False)
        if not isinstance(sampler, CanvasSampler):
            return 0
        chunk = min(
            settings.n_ubatch or _USUAL_CHUNK, settings.n_batch or _LARGEST_CHUNK, _LARGEST_CHUNK
        )
        return max(settings.canvas_length or sampler.canvas_length, chunk)

    def largest_steps(self, settings: Settings) -> int:
        """How many of those a step must have room for, to take a canvas of each running request."""
        sampler = self.sampler(on_gpu=False)
        if not isinstance(sampler, CanvasSampler) or not settings.cont_batching:
            return 1
        running = max(settings.max_concurrent, 0) or settings.context_pool_size or USUAL_POOL_SIZE
        rows = running * (settings.canvas_length or sampler.canvas_length)
        return -(-rows // self.step_rows(settings))

    def longest(self, settings: Settings) -> int:
        """No sequence can be longer than this."""
        given = settings.n_ctx, settings.processing_tokens, settings.context_pool_n_ctx
        return max(self.context_length, *given)

    @property
    def usual_context(self) -> int:
        """A masked model's pass costs as much as its context, so few users want a long one."""
        usual = 8192 if isinstance(self.family.sampler, CanvasSampler) else 2048
        return min(usual, self.context_length)

    def traits(
        self, vocabulary: Vocabulary, mask_token: int | None = None, shifted: bool | None = None
    ) -> Traits:
        """The last two arguments correct a mislabelled conversion."""
        metadata, special = self.file.metadata, vocabulary.control | vocabulary.user_defined
        ends = {special[marker] for marker in self.family.end_markers if marker in special}
        if isinstance(self.family.sampler, CanvasSampler):
            return Traits(vocabulary.size, vocabulary.ends | ends)
        if mask_token is None:
            mask_token = metadata.get("tokenizer.ggml.mask_token_id", self.family.mask_token)
        if mask_token is None or not 0 <= mask_token < vocabulary.size:
            raise StartupError(
                f"{self.file.path} has no mask token among its {vocabulary.size} tokens; "
                "give its id with --mask-token"
            )
        if shifted is None:
            shifted = metadata.get("diffusion.shift_logits", True) not in (False, "false")
        return Traits(vocabulary.size, vocabulary.ends | ends, mask_token, shifted)


def describe(path: Path) -> Description:
    file = read_gguf(path)
    if file.architecture in FAMILIES:
        return Description(file, FAMILIES[file.architecture])
    causal = file.metadata.get(f"{file.architecture}.attention.causal", True)
    diffusion = not causal or any(
        word in file.architecture for word in ("diffus", "llada", "dream")
    )
    known = ", ".join(FAMILIES)
    if diffusion or not file.architecture:
        raise StartupError(
            f"{path} has the unknown architecture {file.architecture!r}; use a file of: {known}"
        )
    raise StartupError(
        f"{path} has the architecture {file.architecture!r}, which is not a diffusion model that "
        f"denoised knows; serve it with llama-server, or use a file of: {known}"
    )
