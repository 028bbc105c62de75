"""Finds the model's file: on disk, on the hub, or by building the starter."""
