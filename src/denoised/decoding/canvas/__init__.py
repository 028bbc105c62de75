"""Canvas diffusion, as in DiffusionGemma."""
