"""Blends a checkpoint with the adapter that it started from, in the form that the package ships.

Usage: .venv/bin/python -m scripts.starter.export CHECKPOINT FIRST_ADAPTER NEW_ADAPTER
"""

import sys

import torch
from safetensors.torch import load_file, save_file

# Training for parallelism makes the model forget facts. Going part of the way back restores them.
KEPT = 0.6

if __name__ == "__main__":
    checkpoint, started_from, target = sys.argv[1:]
    first, trained = load_file(started_from), torch.load(checkpoint)["adapter"]
    blended = {
        name: (1 - KEPT) * first[name].float() + KEPT * values.detach().half().float()
        for name, values in trained.items()
    }
    save_file({name: values.half() for name, values in blended.items()}, target)
