"""Reads audit logs, ours and llama-diffusion-http's, and sums them up."""
