"""The shapes of each API's requests and replies."""
