"""`denoised check`: the same steps on several paths, which must agree."""
