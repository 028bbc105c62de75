"""An OpenAI-compatible server for GGUF diffusion language models.

The interface is the command, the HTTP routes and `denoised.replicas.build`. All else is private.
"""

from denoised._version import find_version as _find_version

__all__ = ["__version__"]
__version__ = _find_version()
