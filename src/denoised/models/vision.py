"""Joins a model with its projector, and works out the memory that reading images takes."""

from denoised.errors import StartupError
from denoised.host.footprint import HOST, KEPT_IMAGES, Bytes, ImageMemory
from denoised.models.description import Description
from denoised.models.hyperparameters import Hyperparameters
from denoised.runtime.devices import Device
from denoised.runtime.projector import Projector, read_projector
from denoised.settings import Settings

_DECODING_BYTES = 17  # for each pixel of a file, at the peak. WebP takes the most
_ENCODING_BYTES = 48  # for each pixel of a picture: libmtmd keeps several copies, as floats


def projector_for(model: Description, settings: Settings) -> Projector | None:
    """Takes settings whose `mmproj` has been located."""
    if not settings.mmproj:
        return None
    if not model.shape(settings).has_prefill:
        raise StartupError("--mmproj: a masked model cannot read images; remove the option")
    projector = read_projector(settings.mmproj, settings.image_max_tokens)
    width = Hyperparameters(model.file).width
    if projector.width != width:
        raise StartupError(
            f"{settings.mmproj} is for a model of width {projector.width}, and this one has "
            f"{width}; give the model's own projector, or --no-mmproj"
        )
    return projector


def image_memory(projector: Projector, device: Device, settings: Settings) -> ImageMemory:
    decoding = _DECODING_BYTES * settings.max_image_pixels
    pictures = 3 * projector.most_pixels * (settings.max_images + KEPT_IMAGES)
    encoding = _ENCODING_BYTES * projector.most_pixels + KEPT_IMAGES * projector.span_bytes
    on_host = Bytes({HOST: decoding + pictures + encoding})
    return ImageMemory(
        weights=Bytes({device.name: projector.weight_bytes}),
        buffers=Bytes({device.name: projector.compute_bytes}) + on_host,
    )
