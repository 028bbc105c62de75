"""Every option, declared once for its flag and its help."""

from denoised.settings.decoding import DecodingOptions
from denoised.settings.model import ModelOptions
from denoised.settings.runtime import RuntimeOptions
from denoised.settings.server import HttpOptions, LogOptions


class Settings(ModelOptions, HttpOptions, RuntimeOptions, DecodingOptions, LogOptions):
    """Each base is a heading of the help."""
