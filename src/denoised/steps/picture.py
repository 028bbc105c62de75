"""An image as the projector takes it."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True, eq=False)
class Picture:
    width: int
    height: int
    pixels: bytes = field(repr=False)  # red, green and blue, a row after another
    digest: bytes  # of the size and the pixels
