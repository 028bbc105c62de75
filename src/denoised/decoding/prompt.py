"""A prompt: token ids, and spans of them that stand for media such as an image."""

from dataclasses import dataclass, replace

import numpy as np

from denoised.steps.arrays import Floats, Ints
from denoised.steps.segment import Embeddings, Segment


@dataclass(frozen=True, kw_only=True)
class MediaSpan:
    """Positions that hold placeholder tokens. The model reads the embeddings instead."""

    start: int
    embeddings: Floats  # one row for each position
    digest: bytes  # of the content, so that the prompt cache tells two spans apart

    @property
    def end(self) -> int:
        return self.start + len(self.embeddings)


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

    def with_media(self, segment: Segment) -> Segment:
        """Returns the segment with embeddings wherever it holds a span's placeholders."""
        if not self.spans:
            return segment
        embeddings = []
        for span in self.spans:
            start = max(span.start, segment.start)
            end = min(span.end, segment.start + len(segment.tokens))
            first_row = start - segment.start
            # Guidance masks the prompt, and its media must then be hidden too.
            if start < end and segment.tokens[first_row] == self.tokens[start]:
                values = span.embeddings[start - span.start : end - span.start]
                embeddings.append(Embeddings(first_row, values))
        return replace(segment, embeddings=tuple(embeddings))
