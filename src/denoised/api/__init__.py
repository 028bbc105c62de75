"""Routes and wire shapes."""
