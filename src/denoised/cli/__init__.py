"""The `denoised` command."""
