"""Block diffusion: finished blocks have exact K/V, and only the open one is recomputed."""
