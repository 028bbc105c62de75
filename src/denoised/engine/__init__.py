"""The child process that owns the model, and its supervisor."""
