"""Speculative decoding: a drafter proposes tokens, and a causal pass verifies them."""
