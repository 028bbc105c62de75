"""Writes a checkpoint's adapter in the form that the package ships.

Usage: .venv/bin/python -m scripts.starter.export FOLDER/checkpoint.pt ADAPTER.safetensors
"""

import sys

import torch
from safetensors.torch import save_file

if __name__ == "__main__":
    checkpoint, target = sys.argv[1:]
    adapter = torch.load(checkpoint)["adapter"]
    save_file({name: values.detach().half() for name, values in adapter.items()}, target)
