"""`denoised bench`: a client that times any OpenAI-compatible server."""
