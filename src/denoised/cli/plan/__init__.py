"""Works out from a GGUF's header whether the model fits, and for how many requests."""
