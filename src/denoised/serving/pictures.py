"""Decodes the image files of requests, and keeps their pixels within a fixed amount of memory."""

import base64
import binascii
import hashlib
import io
import warnings
from collections.abc import Callable
from functools import partial
from weakref import WeakValueDictionary

from cachetools import LRUCache
from PIL import Image, ImageOps, UnidentifiedImageError

from denoised.chat.images import GivenImage
from denoised.errors import IntakeFull, InvalidRequest, LimitExceeded
from denoised.host.footprint import KEPT_IMAGES
from denoised.runtime.projector import Projector
from denoised.settings import Settings
from denoised.steps.picture import Picture

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow reads others too, some by running programs
_RETRY_SECONDS = 5
_SIXTEEN_BITS = ("I;16", "I;16B", "I")


class Pictures:
    """Only one thread at a time may use this, which also bounds the memory of decoding."""

    def __init__(self, projector: Projector, settings: Settings) -> None:
        self._projector = projector
        self._most_pixels = settings.max_image_pixels
        self._most_alive = settings.max_images + KEPT_IMAGES
        self._alive = WeakValueDictionary[bytes, Picture]()
        # An agent sends all of its images again in each turn.
        self._kept = LRUCache[bytes, Picture](self._most_alive)
        # Our own limit is checked first, and this one would only print a warning.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or 0, self._most_pixels)

    def of(self, image: GivenImage) -> Picture:
        key = hashlib.sha256(repr((image.owner, image.is_low_detail)).encode())
        key.update(image.data.encode())
        picture = self._alive.get(key.digest())
        if not picture:
            self._make_room()
            size_for = partial(self._projector.size_for, low_detail=image.is_low_detail)
            picture = decode(image, size_for, self._most_pixels)
        self._alive[key.digest()] = self._kept[key.digest()] = picture
        return picture

    def _make_room(self) -> None:
        while len(self._alive) >= self._most_alive and self._kept:
            self._kept.popitem()
        if len(self._alive) >= self._most_alive:
            raise IntakeFull(
                "the server holds too many images of other requests (--max-images)",
                retry_after=_RETRY_SECONDS,
            )


def decode(
    image: GivenImage, size_for: Callable[[int, int], tuple[int, int]], most_pixels: int
) -> Picture:
    """Returns the image upright, in RGB, and in the size that `size_for` gives."""
    param = image.param
    try:
        data = base64.b64decode(image.data)
    except (binascii.Error, ValueError):
        raise InvalidRequest(f"{param}: the image's data is not base64", param=param) from None
    too_large = LimitExceeded(
        f"{param}: the image has more than {most_pixels} pixels (--max-image-pixels)", param=param
    )
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as opened:
            if opened.width * opened.height > most_pixels:
                raise too_large
            ImageOps.exif_transpose(opened, in_place=True)
            width, height = size_for(*opened.size)
            resized = _in_eight_bits(opened).resize((width, height), Image.Resampling.BICUBIC)
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        reason = "the image is damaged, or is not a PNG, JPEG, WebP or GIF file"
        raise InvalidRequest(f"{param}: {reason}", param=param) from None
    except InvalidRequest:
        raise
    except Exception:  # a damaged file can raise almost anything
        raise InvalidRequest(f"{param}: the image's file is damaged", param=param) from None
    pixels = _on_white(resized).tobytes()
    digest = hashlib.sha256(f"{width}x{height}".encode() + pixels).digest()
    return Picture(width=width, height=height, pixels=pixels, digest=digest)


def _in_eight_bits(image: Image.Image) -> Image.Image:
    if image.mode in _SIXTEEN_BITS:  # converting would clip its values, and not scale them
        return image.point(lambda value: value / 257).convert("L")
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _on_white(image: Image.Image) -> Image.Image:
    """What is transparent is often stored as black, on which black text would vanish."""
    if image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert("RGB")
