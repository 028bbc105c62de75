"""`denoised eval`: what each preset costs, on a user's own model and prompts."""
