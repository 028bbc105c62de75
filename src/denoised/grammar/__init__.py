"""Structured output: from a schema or a pattern to a grammar, and from that to allowed tokens."""
