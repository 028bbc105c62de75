"""Masked diffusion, as in LLaDA and Dream."""
