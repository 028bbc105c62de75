"""Tokenises a prompt that has images: each becomes its projector's markers and spans."""

from collections.abc import Sequence

import numpy as np

from denoised.chat.effort import checkpoint
from denoised.chat.images import MARK, GivenImage
from denoised.chat.tokenizer import Tokenizer
from denoised.decoding.prompt import MediaSpan, Prompt
from denoised.errors import StartupError
from denoised.runtime.projector import Projector
from denoised.serving.pictures import Pictures
from denoised.settings import Settings
from denoised.steps.segment import TwoWay


class Vision:
    def __init__(self, projector: Projector, tokenizer: Tokenizer, settings: Settings) -> None:
        known = tokenizer.markers.tokens
        for marker in (projector.placeholder, *projector.markers):
            if marker not in known:
                raise StartupError(
                    f"{projector.file.path} needs the token {marker}, which the model lacks; "
                    "give the model's own projector, or --no-mmproj"
                )
        self._projector = projector
        self._tokenizer = tokenizer
        self._placeholder = known[projector.placeholder]
        self._two_way: TwoWay | None = settings.image_attention if projector.is_two_way else None
        self._pictures = Pictures(projector, settings)

    def prompt(
        self, text: str, images: Sequence[GivenImage], *, add_bos: bool, at_most: int
    ) -> Prompt:
        """Stops once it has `at_most` tokens."""
        first, *rest = MARK.split(text)
        tokens = self._tokenizer.encode(first, add_bos=add_bos, at_most=at_most)
        spans: list[MediaSpan] = []
        for number, following in zip(rest[::2], rest[1::2], strict=True):
            checkpoint()
            if len(tokens) >= at_most:
                break
            self._add_image(images[int(number)], tokens, spans)
            tokens += self._tokenizer.encode(following, add_bos=False, at_most=at_most)
        return Prompt(np.array(tokens, np.int32), tuple(spans))

    def with_placeholders(self, text: str) -> str:
        """Returns a rendered text as a template would have written it."""
        return MARK.sub(self._projector.placeholder, text)

    def _add_image(self, image: GivenImage, tokens: list[int], spans: list[MediaSpan]) -> None:
        picture = self._pictures.of(image)
        earlier_spans = len(spans)
        for piece in self._projector.layout(picture.width, picture.height):
            if isinstance(piece, str):
                tokens += self._tokenizer.encode(piece, add_bos=False)
                continue
            span = MediaSpan(
                start=len(tokens),
                length=piece,
                picture=picture,
                part=len(spans) - earlier_spans,
                two_way=self._two_way,
            )
            spans.append(span)
            tokens += [self._placeholder] * piece
