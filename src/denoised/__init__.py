"""An OpenAI-compatible server for GGUF diffusion language models.

The command line and the HTTP routes are the interface. Every submodule is private.
"""

__all__ = ["__version__"]
__version__ = "0.1.0"
