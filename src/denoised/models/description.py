"""What the header of a file says about the model in it."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from denoised.decoding.method import Method
from denoised.decoding.shape import StepShape
from denoised.decoding.task import Traits
from denoised.errors import StartupError
from denoised.host.footprint import Lengths
from denoised.models import diffusion_gemma, dream, llada, llada2, llada_moe, nemotron, rnd1
from denoised.models.family import Family
from denoised.models.hyperparameters import Hyperparameters
from denoised.runtime.gguf_file import GgufFile, Source, read_gguf
from denoised.runtime.placement import is_expert
from denoised.runtime.vocabulary import Vocabulary
from denoised.settings import Settings
from denoised.settings.admission import LONGEST_CONTEXT, USUAL_POOL_SIZE
from denoised.steps.arrays import divided_up

FAMILIES = {
    module.FAMILY.architecture: module.FAMILY
    for module in (diffusion_gemma, llada, llada_moe, dream, rnd1)
}

# The converter names a model after the folder that it was in: a working title, or a hub revision.
_NO_NAME = re.compile(r"|dg[ _-]rc\d.*|[0-9a-f]{40}", re.IGNORECASE)
_LONG_CONTEXT = 32768  # a coding agent's first prompt, and some turns
_USUAL_BATCH = 16  # requests
_LARGEST_BATCH = 64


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
        stored = Hyperparameters(self.file).count("context_length")
        return min(stored, self.family.trained_context or LONGEST_CONTEXT)

    @property
    def has_experts(self) -> bool:
        return any(map(is_expert, self.file.tensors))

    @property
    def chat_template(self) -> str | None:
        return self.file.metadata.get("tokenizer.chat_template")

    def load_vocabulary(self) -> Vocabulary:
        return Vocabulary(self.file.parts, self.family.vocabulary_as or self.file.architecture)

    def method(self, settings: Settings, *, on_gpu: bool = False) -> Method[Any]:
        """Returns the family's decoding method, with the file's defaults, then the options."""
        usual = self.family.method.for_model(self.file.metadata, on_gpu=on_gpu)
        return replace(usual, parameters=settings.applied_to(usual.parameters))

    def shape(self, settings: Settings) -> StepShape:
        shape: StepShape = self.method(settings).parameters.shape
        return shape

    def step_rows(self, settings: Settings) -> int:
        image_rows = settings.image_max_tokens if settings.mmproj else 0  # an image is never cut
        return self.shape(settings).step_rows(max(settings.prefill_chunk, image_rows))

    def batch_width(self, settings: Settings) -> int:
        """Returns how many times `step_rows` a batch needs, for a block of each running request."""
        shape = self.shape(settings)
        if not shape.has_prefill or not settings.cont_batching:
            return 1
        return divided_up(_running(settings) * shape.growth_unit, self.step_rows(settings))

    def most_requests(self, settings: Settings) -> int:
        """Returns how many requests may share a step."""
        return min(max(_running(settings), _USUAL_BATCH), _LARGEST_BATCH)

    def longest(self, settings: Settings) -> int:
        """Returns an upper bound on the length of any sequence."""
        return max(self.context_length, settings.context_length or 0, settings.context_pool_n_ctx)

    def lengths(self, settings: Settings) -> Lengths:
        usual = min(self.method(Settings()).facts.usual_context, self.context_length)
        long = settings.context_length or max(min(_LONG_CONTEXT, self.context_length), usual)
        return Lengths(usual=usual, long=max(long, settings.context_pool_n_ctx))

    def traits(
        self, vocabulary: Vocabulary, mask_token: int | None = None, shifted: bool | None = None
    ) -> Traits:
        """Returns what decoding needs to know. The last two arguments override wrong metadata."""
        metadata = self.file.metadata
        special = vocabulary.control | vocabulary.user_defined
        ends = {special[marker] for marker in self.family.end_markers if marker in special}
        if not self.family.method.facts.uses_mask_token:
            return Traits(
                vocabulary_size=vocabulary.size,
                end_tokens=vocabulary.ends | ends,
                pad_token=special.get("<pad>"),
            )
        if mask_token is None:
            mask_token = metadata.get("tokenizer.ggml.mask_token_id", self.family.mask_token)
        if mask_token is None or not 0 <= mask_token < vocabulary.size:
            raise StartupError(
                f"{self.file.path} has no mask token among its {vocabulary.size} tokens; "
                "give its id with --mask-token"
            )
        if shifted is None:
            shifted = metadata.get("diffusion.shift_logits", self.family.shifted)
            shifted = shifted not in (False, "false")
        if shifted and not self.family.method.facts.may_be_shifted:
            name = self.family.architecture
            raise StartupError(
                f"--shift-logits or the GGUF file asks for shifted logits, but those of {name} "
                "are never shifted; use --no-shift-logits"
            )
        return Traits(
            vocabulary_size=vocabulary.size,
            end_tokens=vocabulary.ends | ends,
            mask_token=mask_token,
            shifted=shifted,
        )


def _running(settings: Settings) -> int:
    return max(settings.max_concurrent, 0) or settings.context_pool_size or USUAL_POOL_SIZE


def _family_of(file: GgufFile) -> Family | None:
    # Two families need more than the architecture: LLaDA2 has versions, and Nemotron's files are
    # labelled as other models.
    return llada2.family_of(file) or nemotron.family_of(file) or FAMILIES.get(file.architecture)


def describe(source: Source) -> Description:
    file = read_gguf(source)
    path = file.path
    try:
        if family := _family_of(file):
            family.method.for_model(file.metadata, on_gpu=True)  # checks the file's defaults
            return Description(file, family)
    except ValidationError as error:
        problem = error.errors()[0]
        raise StartupError(
            f"{path} stores {problem['input']!r} as its {problem['loc'][0]}, which no model can "
            "have; convert it again"
        ) from None
    causal = file.metadata.get(f"{file.architecture}.attention.causal", True)
    named_diffusion = any(word in file.architecture for word in ("diffus", "llada", "dream"))
    known = ", ".join([*FAMILIES, "llada2", "Nemotron-Labs-Diffusion"])
    if named_diffusion or not causal or not file.architecture:
        raise StartupError(
            f"{path} has the unknown architecture {file.architecture!r}; "
            f"use a model with one of these architectures: {known}"
        )
    raise StartupError(
        f"{path} has the architecture {file.architecture!r}, which is not a diffusion model that "
        f"denoised knows; serve it with llama-server, or use one of these: {known}"
    )
