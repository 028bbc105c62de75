"""An OpenAI-compatible server for GGUF diffusion language models.

The interface is the command, the HTTP routes and `denoised.replicas.build`. All else is private.
"""

__all__ = ["__version__"]
__version__ = "0.1.0"
