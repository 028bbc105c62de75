"""Image files as people have them, and as they are when damaged."""

import base64
import gc
import random
import zlib

import numpy as np
import pytest
from PIL import Image

from denoised.chat.images import GivenImage
from denoised.errors import IntakeFull, InvalidRequest
from denoised.runtime.projector import read_projector
from denoised.serving.pictures import Pictures, decode
from denoised.settings import Settings
from harness.ggufs.vision import write_random_projector
from harness.pictures import in_base64, noise, shape_on_white

UPRIGHT = shape_on_white("triangle", "black", (96, 48))


@pytest.fixture(scope="module")
def projector(tmp_path_factory):
    return read_projector(write_random_projector(tmp_path_factory.mktemp("p") / "p.gguf", 32), 280)


def decoded(data, most_pixels=10**6):
    picture = decode(GivenImage(param="the.place", data=data), lambda *size: size, most_pixels)
    return np.frombuffer(picture.pixels, np.uint8).reshape(picture.height, picture.width, 3)


def on_transparent_black(mode):
    image = Image.new("RGBA", UPRIGHT.size)
    image.putalpha(UPRIGHT.convert("L").point(lambda value: 255 - value))
    return image.convert(mode)


def rotated(kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # a phone that was held upright
    return in_base64(UPRIGHT.rotate(90, expand=True), kind, exif=exif)


FILES = {
    **{kind: lambda kind=kind: in_base64(UPRIGHT, kind) for kind in ("PNG", "JPEG", "WEBP", "GIF")},
    **{f"rotated {kind}": lambda kind=kind: rotated(kind) for kind in ("JPEG", "WEBP", "PNG")},
    "CMYK": lambda: in_base64(UPRIGHT.convert("CMYK"), "JPEG"),
    "grey": lambda: in_base64(UPRIGHT.convert("L"), "JPEG"),
    "one bit": lambda: in_base64(UPRIGHT.convert("1")),
    "transparent": lambda: in_base64(on_transparent_black("RGBA")),
    "transparent grey": lambda: in_base64(on_transparent_black("LA")),
    "transparent GIF": lambda: in_base64(on_transparent_black("RGBA"), "GIF"),
    "animated": lambda: in_base64(UPRIGHT, "GIF", save_all=True, append_images=[noise(96, 48)]),
    "two frames": lambda: in_base64(UPRIGHT, "MPO", save_all=True, append_images=[noise(96, 48)]),
    "in lines": lambda: base64.encodebytes(base64.b64decode(in_base64(UPRIGHT))).decode(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file_reads_as_the_plain_one(name):
    assert np.abs(decoded(FILES[name]()) - np.asarray(UPRIGHT, float)).mean() < 3


def test_sixteen_bits_are_scaled_and_not_clipped():
    ramp = Image.fromarray(np.uint16([[0, 128 * 257, 65535]]))
    assert decoded(in_base64(ramp))[0].tolist() == [[0] * 3, [128] * 3, [255] * 3]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (in_base64(noise(64, 64))[:4000], "file is damaged"),
        (in_base64(noise(64, 64), "JPEG")[:1000], "file is damaged"),
        (in_base64(UPRIGHT, "TIFF"), "not a PNG, JPEG, WebP or GIF"),
        ("", "not a PNG"),
        ("abcde", "not base64"),
        ("ünï", "not base64"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused_by_its_place(data, words):
    with pytest.raises(InvalidRequest, match=f"^the.place: .*{words}"):
        decoded(data)


@pytest.mark.parametrize("side", [1001, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    file = bytearray(base64.b64decode(in_base64(UPRIGHT)))
    file[16:24] = side.to_bytes(4) * 2
    file[29:33] = zlib.crc32(file[12:29]).to_bytes(4)
    with pytest.raises(InvalidRequest, match=r"the.place: .*1000000 pixels \(--max-image-pixels"):
        decoded(base64.b64encode(file).decode())


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("name", ["PNG", "rotated JPEG", "rotated WEBP", "animated"])
def test_a_file_with_changed_bytes_is_read_or_refused(name):
    rng = random.Random(0)
    refusals = 0
    for _ in range(100):
        file = bytearray(base64.b64decode(FILES[name]()))
        file[rng.randrange(min(len(file), 200))] = rng.randrange(256)
        try:
            decoded(base64.b64encode(file).decode())
        except InvalidRequest:
            refusals += 1
    assert refusals


@pytest.mark.parametrize(
    ("size", "tokens"),
    [((1, 1), 256), ((1920, 1080), 264), ((8000, 6000), 266), ((5000, 2), 280), ((3, 900), 280)],
)
def test_any_shape_gets_about_the_budget(projector, size, tokens):
    assert projector.layout(*projector.size_for(*size, low_detail=False))[1] == tokens


def test_pixels_are_shared_within_an_owner_and_are_bounded(projector):
    pictures = Pictures(projector, Settings(max_images=1))

    def of(seed, owner=""):
        return pictures.of(GivenImage(param="", data=in_base64(noise(2, 2, seed)), owner=owner))

    assert of(0) is of(0) is not of(0, "another")
    held = [of(seed) for seed in range(33)]
    with pytest.raises(IntakeFull):
        of(33)
    held.pop()
    gc.collect()
    assert of(33).digest not in {picture.digest for picture in held}
