"""Every option, declared once for its flag, its variable, its key in a file and its help."""

from denoised.settings.admission import ContextOptions, MemoryOptions, PoolOptions, QueueOptions
from denoised.settings.decoding import DecodingOptions
from denoised.settings.images import ImageOptions
from denoised.settings.limits import LimitOptions
from denoised.settings.model import ModelOptions
from denoised.settings.runtime import RuntimeOptions
from denoised.settings.server import AccessOptions, HttpOptions, LogOptions


class Settings(
    ModelOptions,
    ImageOptions,
    HttpOptions,
    AccessOptions,
    RuntimeOptions,
    DecodingOptions,
    ContextOptions,
    PoolOptions,
    MemoryOptions,
    QueueOptions,
    LimitOptions,
    LogOptions,
):
    """Each base is a heading of the help."""
