"""The five size fields of a request, and the context that they ask for."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from denoised.admission.sizing import ContextRequest, PrefillLimit
from denoised.decoding.parameters import MOST_TOKENS
from denoised.settings import Settings

_Size = Annotated[int | None, Field(ge=-MOST_TOKENS, le=MOST_TOKENS)]


def _named(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names))


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """The size fields that a request or the flags give. None is not given."""

    n_ctx: int | None = None
    processing_tokens: int | None = None
    n_batch: int | None = None
    n_ubatch: int | None = None
    ctx_headroom_tokens: int | None = None

    @classmethod
    def of_flags(cls, settings: Settings) -> "Sizes":
        return cls(
            n_ctx=settings.n_ctx or None,
            processing_tokens=settings.processing_tokens or None,
            n_batch=settings.n_batch or None,
            n_ubatch=settings.n_ubatch or None,
            ctx_headroom_tokens=max(settings.ctx_headroom_tokens, 0),
        )

    @property
    def batch_fields(self) -> dict[str, int]:
        """The batch sizes that are given, by name."""
        sizes = {"n_batch": self.n_batch, "n_ubatch": self.n_ubatch}
        return {name: size for name, size in sizes.items() if size}

    def context_request(self, settings: Settings) -> ContextRequest:
        sizes = self._with_flags(settings)
        batches = sizes.batch_fields
        prefill_limit = None
        if batches:
            smallest = min(batches, key=batches.__getitem__)
            prefill_limit = PrefillLimit(rows=batches[smallest], param=smallest)
        return ContextRequest(
            length=self.n_ctx or self.processing_tokens,
            least_reply_room=sizes.ctx_headroom_tokens or 0,
            prefill_limit=prefill_limit,
            least_charged_tokens=max(batches.values(), default=0),
        )

    def record_fields(self, settings: Settings) -> dict[str, int]:
        """Returns the fields as an audit record repeats them, with 0 for one that nobody gave."""
        return {name: size or 0 for name, size in vars(self._with_flags(settings)).items()}

    def _with_flags(self, settings: Settings) -> "Sizes":
        values = vars(Sizes.of_flags(settings)).copy()
        if self.processing_tokens:  # the flag -c must not beat the request's own size
            values["n_ctx"] = None
        values |= {name: size for name, size in vars(self).items() if size is not None}
        return Sizes(**values)


class SizeFields(BaseModel):
    """The size fields of a request's body."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    n_ctx: _Size = _named("n_ctx", "ctx_size", "context_size")
    """The context to allocate. One that cannot hold the prompt and the output limit is a 400."""
    processing_tokens: _Size = _named("processing_tokens", "allocated_tokens", "alloc_tokens")
    """The same, unless `n_ctx` is given."""
    n_batch: _Size = _named("n_batch", "batch_size")
    n_ubatch: _Size = _named("n_ubatch", "ubatch_size", "micro_batch_size")
    ctx_headroom_tokens: _Size = _named(
        "ctx_headroom_tokens", "context_headroom", "processing_headroom"
    )

    def sizes(self) -> Sizes:
        headroom = self.ctx_headroom_tokens
        return Sizes(
            n_ctx=_if_positive(self.n_ctx),
            processing_tokens=_if_positive(self.processing_tokens),
            n_batch=_if_positive(self.n_batch),
            n_ubatch=_if_positive(self.n_ubatch),
            ctx_headroom_tokens=None if headroom is None else max(headroom, 0),
        )


def _if_positive(size: int | None) -> int | None:
    return size if size and size > 0 else None
