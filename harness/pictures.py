"""Pictures that tests draw, and the forms in which requests carry them."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image, ImageDraw


def shape_on_white(shape: str, colour: str, size: tuple[int, int] = (400, 300)) -> Image.Image:
    image = Image.new("RGB", size, "white")
    x, y = size[0] // 2, size[1] // 2
    radius = min(size) // 3
    if shape == "circle":
        ImageDraw.Draw(image).circle((x, y), radius, fill=colour)
    else:
        corners = {"triangle": 3, "square": 4}[shape]
        ImageDraw.Draw(image).regular_polygon((x, y, radius), corners, fill=colour)
    return image


def noise(width: int, height: int, seed: int = 0) -> Image.Image:
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def in_base64(image: Image.Image, kind: str = "PNG", **options: Any) -> str:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return base64.b64encode(file.getvalue()).decode()


def data_url(image: Image.Image, kind: str = "PNG") -> str:
    return f"data:image/{kind.lower()};base64,{in_base64(image, kind)}"


def image_part(image: Image.Image, **fields: Any) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": data_url(image), **fields}}
