"""What the header of a projector's file says: how an image is sized, and which tokens it becomes.

libmtmd knows that too, but only once it has loaded the weights, which the HTTP process never does.
"""

from abc import ABC, abstractmethod
from math import ceil, floor, sqrt
from pathlib import Path
from typing import ClassVar

from denoised.errors import StartupError
from denoised.host.footprint import MIB
from denoised.runtime.gguf_file import GgufFile, read_gguf

# An image's part of a prompt: text, and for each span of embeddings its number of rows.
Layout = list[str | int]

_LOW_DETAIL_TOKENS = 70  # the smallest budget that Gemma was trained on
_FLOAT_BYTES = 4


class Projector(ABC):
    placeholder: ClassVar[str]  # the token that stands where the embeddings go
    markers: ClassVar[tuple[str, ...]]  # the vocabulary must have these
    is_two_way: ClassVar[bool]  # the rows of an image attend to each other in both directions
    takes_any_size: ClassVar[bool]  # or else it cuts an image into tiles
    _output_matrix: ClassVar[str]

    def __init__(self, file: GgufFile, budget: int) -> None:
        self.file = file
        self.budget = budget  # the most rows of an image, if the projector takes any size
        self._patch = self._count("patch_size")
        self._merged = int(file.metadata.get("clip.vision.projector.scale_factor", 3))
        if self._output_matrix not in file.tensors:
            raise StartupError(f"{file.path} has no tensor {self._output_matrix}; convert it again")
        self.width = file.tensors[self._output_matrix].shape[1]

    @property
    @abstractmethod
    def most_rows(self) -> int:
        """Of one span."""

    @property
    @abstractmethod
    def most_pixels(self) -> int:
        """Of an image that has been resized."""

    @abstractmethod
    def size_for(self, width: int, height: int, *, low_detail: bool) -> tuple[int, int]:
        """Returns the width and height to which an image is resized."""

    @abstractmethod
    def layout(self, width: int, height: int) -> Layout:
        """Takes the size of an image that has been resized."""

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.size for tensor in self.file.tensors.values())

    @property
    def compute_bytes(self) -> int:
        """A bound on libmtmd's compute buffer for the largest span, with a device's workspace."""
        patches = self.most_rows * self._merged**2
        numbers = 5 * self._count("embedding_length") + 4 * self._count("feed_forward_length")
        return _FLOAT_BYTES * patches * numbers + 32 * MIB

    @property
    def span_bytes(self) -> int:
        return _FLOAT_BYTES * self.most_rows * self.width

    def _count(self, key: str) -> int:
        value = self.file.required(f"clip.vision.{key}")
        if not isinstance(value, int) or value < 1:
            raise StartupError(f"{self.file.path} has {value!r} as its {key}; convert it again")
        return value


class Gemma4Projector(Projector):
    """Every image is scaled to the area of the budget, as `transformers` scales it."""

    placeholder = "<|image|>"
    markers = ("<|image>", "<image|>")
    is_two_way = True
    takes_any_size = True
    _output_matrix = "mm.input_projection.weight"

    @property
    def most_rows(self) -> int:
        return self.budget

    @property
    def most_pixels(self) -> int:
        return self.budget * self._side**2

    def size_for(self, width: int, height: int, *, low_detail: bool) -> tuple[int, int]:
        budget = min(self.budget, _LOW_DETAIL_TOKENS) if low_detail else self.budget
        factor = sqrt(budget * self._side**2 / (width * height))
        across = floor(factor * width / self._side)
        down = floor(factor * height / self._side)
        if not down:  # it is so thin that it gets a single line of tokens
            across, down = min(width // height, budget), 1
        elif not across:
            across, down = 1, min(height // width, budget)
        return across * self._side, down * self._side

    def layout(self, width: int, height: int) -> Layout:
        before, after = self.markers
        return [before, (width // self._side) * (height // self._side), after]

    @property
    def _side(self) -> int:
        """Of the square of pixels that becomes one token."""
        return self._patch * self._merged


class Idefics3Projector(Projector):
    """SmolVLM's: an image is cut into tiles, and a small copy of the whole follows them."""

    placeholder = "<image>"
    markers = ("<fake_token_around_image>", "<global-img>")
    is_two_way = False
    takes_any_size = False
    _output_matrix = "mm.model.fc.weight"

    @property
    def most_rows(self) -> int:
        return (self._count("image_size") // self._patch // self._merged) ** 2

    @property
    def most_pixels(self) -> int:
        return self._count("preproc_image_size") ** 2

    def size_for(self, width: int, height: int, *, low_detail: bool) -> tuple[int, int]:
        # libmtmd enlarges a small image itself.
        factor = min(self._count("preproc_image_size") / max(width, height), 1)
        shortest = ceil(factor * max(width, height) / 256)  # it fails on a side that rounds to 0
        return max(round(factor * width), shortest), max(round(factor * height), shortest)

    def layout(self, width: int, height: int) -> Layout:
        around, whole = self.markers
        longest = self._count("preproc_image_size")
        ratio = width / height
        shorter = int(longest / ratio) if width >= height else int(longest * ratio)
        tiles = [
            ceil(side / self._count("image_size")) for side in (longest, shorter + shorter % 2)
        ]
        across, down = tiles if width >= height else reversed(tiles)
        layout: Layout = []
        for row in range(1, down + 1):
            for column in range(1, across + 1):
                layout += [f"{around}<row_{row}_col_{column}>", self.most_rows]
            layout.append("\n" if row < down else "\n\n")
        return [*layout, around + whole, self.most_rows, around]


_PROJECTORS: dict[str, type[Projector]] = {
    "gemma4v": Gemma4Projector,
    "idefics3": Idefics3Projector,
}


def read_projector(path: Path, budget: int) -> Projector:
    if not path.is_file():
        raise StartupError(f"--mmproj: there is no file {path}")
    file = read_gguf(path)
    metadata = file.metadata
    kind = metadata.get("clip.projector_type") or metadata.get("clip.vision.projector_type")
    if not kind:
        raise StartupError(
            f"{path} is not a projector for images; give a file like mmproj-F16.gguf"
        )
    if kind not in _PROJECTORS:
        raise StartupError(f"{path} has the type {kind}, and not one of {', '.join(_PROJECTORS)}")
    return _PROJECTORS[kind](file, budget)
