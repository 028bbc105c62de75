"""Whether a model fits, and for how many, from its header alone."""
