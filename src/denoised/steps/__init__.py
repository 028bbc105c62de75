"""What a decoder asks of a step, and what it gets back. Decoding and the runtime share it."""
