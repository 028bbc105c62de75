"""The routes of llama-server and of llama-diffusion-http."""
