"""Runs the same steps on several back ends and devices, which must agree."""
