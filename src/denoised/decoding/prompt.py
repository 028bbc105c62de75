"""A prompt: token ids, and spans of them that stand for media such as an image."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from denoised.steps.arrays import Floats, Ints
from denoised.steps.picture import Picture
from denoised.steps.segment import Embeddings, Segment, TwoWay


@dataclass(frozen=True, kw_only=True)
class MediaSpan:
    """Positions that hold placeholder tokens. The model reads the embeddings instead."""

    start: int
    length: int
    picture: Picture
    part: int = 0  # among the spans of its picture
    two_way: TwoWay | None = None

    @property
    def end(self) -> int:
        return self.start + self.length


@dataclass(frozen=True)
class Prompt:
    tokens: Ints
    spans: tuple[MediaSpan, ...] = ()

    def __len__(self) -> int:
        return len(self.tokens)

    def with_tokens(self, tokens: Ints) -> "Prompt":
        """Returns a longer or shorter prompt, whose tokens start as these do."""
        spans = tuple(span for span in self.spans if span.start < len(tokens))
        return Prompt(tokens, spans)

    def extended(self, tokens: list[int]) -> "Prompt":
        return self.with_tokens(np.append(self.tokens, np.array(tokens, np.int32)))

    def truncated(self, length: int) -> "Prompt":
        return self.with_tokens(self.tokens[:length])

    def span_across(self, position: int) -> MediaSpan | None:
        """Returns the span that a cut just before this position would divide."""
        for span in self.spans:
            if span.start < position < span.end:
                return span
        return None

    def spans_in(self, segment: Segment) -> list[MediaSpan]:
        """Returns the spans of which a segment holds any placeholders."""
        end = segment.start + len(segment.tokens)
        return [span for span in self.spans if span.start < end and segment.start < span.end]

    def with_media(self, segment: Segment, encoded: Mapping[int, Floats]) -> Segment:
        """Gives a segment the embeddings of its spans, which `encoded` has by their starts."""
        embeddings = []
        for span in self.spans_in(segment):
            start = max(span.start, segment.start)
            end = min(span.end, segment.start + len(segment.tokens))
            values = encoded[span.start][start - span.start : end - span.start]
            embeddings.append(Embeddings(start - segment.start, values, span.two_way))
        return replace(segment, embeddings=tuple(embeddings)) if embeddings else segment
