"""What the header of a file says about the model in it."""

import re
from dataclasses import dataclass
from functools import cached_property

from denoised.decoding.method import Method
from denoised.decoding.task import Traits
from denoised.errors import StartupError
from denoised.models import diffusion_gemma, dream, llada, llada2, llada_moe, nemotron, rnd1
from denoised.models.family import Family
from denoised.models.hyperparameters import Hyperparameters
from denoised.runtime.gguf_file import GgufFile, Source, read_gguf
from denoised.runtime.vocabulary import Vocabulary
from denoised.settings import Settings
from denoised.settings.admission import LONGEST_CONTEXT, USUAL_POOL_SIZE

FAMILIES = {
    module.FAMILY.architecture: module.FAMILY
    for module in (diffusion_gemma, llada, llada_moe, dream, rnd1)
}

# The converter names a model after the folder that it was in: a working title, or a hub revision.
_NO_NAME = re.compile(r"|dg[ _-]rc\d.*|[0-9a-f]{40}", re.IGNORECASE)
_USUAL_CHUNK, _LARGEST_CHUNK = 512, 4096
_USUAL_BATCH, _LARGEST_BATCH = 16, 64  # requests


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
        return any("_exps." in name for name in self.file.tensors)

    @property
    def chat_template(self) -> str | None:
        return self.file.metadata.get("tokenizer.chat_template")

    def load_vocabulary(self) -> Vocabulary:
        return Vocabulary(self.file.parts, self.family.vocabulary_as or self.file.architecture)

    def method(self, settings: Settings, *, on_gpu: bool = False) -> Method:
        """Returns the family's decoding method, with the file's defaults, then the options."""
        usual = self.family.method.for_model(self.file.metadata, on_gpu=on_gpu)
        return usual.with_options(settings.decoding_options())

    def step_rows(self, settings: Settings) -> int:
        chunk = min(settings.n_ubatch or _USUAL_CHUNK, settings.n_batch or _LARGEST_CHUNK)
        return self.method(settings).step_rows(min(chunk, _LARGEST_CHUNK))

    def batch_width(self, settings: Settings) -> int:
        """How many times `step_rows` a batch needs, to hold a block of each running request."""
        if not (step_rows := self.step_rows(settings)) or not settings.cont_batching:
            return 1
        return -(-_running(settings) * self.method(settings).growth_unit // step_rows)

    def most_requests(self, settings: Settings) -> int:
        """How many may share a step."""
        return min(max(_running(settings), _USUAL_BATCH), _LARGEST_BATCH)

    def longest(self, settings: Settings) -> int:
        """Returns an upper bound on the length of any sequence."""
        given = settings.n_ctx, settings.processing_tokens, settings.context_pool_n_ctx
        return max(self.context_length, *given)

    @property
    def usual_context(self) -> int:
        return min(self.method(Settings()).usual_context, self.context_length)

    def traits(
        self, vocabulary: Vocabulary, mask_token: int | None = None, shifted: bool | None = None
    ) -> Traits:
        """Returns what decoding needs to know. The last two arguments override wrong metadata."""
        metadata, special = self.file.metadata, vocabulary.control | vocabulary.user_defined
        ends = {special[marker] for marker in self.family.end_markers if marker in special}
        if not self.family.method.uses_mask_token:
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
        if shifted and not self.family.method.may_be_shifted:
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


def describe(source: Source) -> Description:
    file = read_gguf(source)
    path = file.path
    # The first two need more than the architecture: one has versions, and one has others' labels.
    if (
        family := llada2.family_of(file)
        or nemotron.family_of(file)
        or FAMILIES.get(file.architecture)
    ):
        return Description(file, family)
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
