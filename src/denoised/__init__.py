"""An OpenAI-compatible server for GGUF diffusion language models.

The interface is the command, the HTTP routes and `denoised.replicas.build`. All else is private.
"""

__all__ = ["__version__"]
__version__: str


def __getattr__(name: str) -> str:
    """Finds the version only when it is asked for, as in a checkout that runs git."""
    if name != "__version__":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from denoised._version import find_version

    return find_version()
