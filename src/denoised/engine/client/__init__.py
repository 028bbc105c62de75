"""The engine as the HTTP process sees it."""
