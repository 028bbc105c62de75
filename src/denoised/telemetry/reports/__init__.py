"""What operators read. Every key that llama-diffusion-http had keeps its name, place and type."""
