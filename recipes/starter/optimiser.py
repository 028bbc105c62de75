"""Muon for the adapter's matrices, in coordinates where each layer's input is white.

A few directions dominate SmolLM2's activations. Plain steps must stay small for their sake, and
then learn little along all the others.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from recipes.starter.network import Network

_MOMENTUM, _DAMPING = 0.9, 0.1


@torch.no_grad()
def measure_inputs(network: Network, run: Callable[[], object]) -> dict[str, Tensor]:
    """For each adapted matrix, the one that whitens the inputs it meets during `run()`."""
    products, linear = {}, network.linear

    def watch(name: str, x: Tensor) -> Tensor:
        if f"{name}.a" in network.adapter:
            unit = torch.nn.functional.normalize(x.float(), dim=1)
            products[name] = products.get(name, 0) + unit.T @ unit
        return linear(name, x)

    network.linear = watch
    run()
    del network.linear
    return {
        f"{name}.a": _inverse_root(product, _DAMPING).bfloat16()
        for name, product in products.items()
    }


class Optimiser:
    def __init__(self, adapter: dict[str, Tensor], whiteners: dict[str, Tensor]) -> None:
        self._adapter, self._whiteners = adapter, whiteners
        self.momentum = {name: torch.zeros_like(values) for name, values in adapter.items()}

    @torch.no_grad()
    def step(self, rate: float) -> None:
        torch.nn.utils.clip_grad_norm_(self._adapter.values(), 1.0)
        for name, values in self._adapter.items():
            ahead = values.grad.lerp(
                self.momentum[name].lerp_(values.grad, 1 - _MOMENTUM), _MOMENTUM
            )
            if (whitener := self._whiteners.get(name)) is None:
                change = _orthogonal(ahead)
            else:
                change = _orthogonal((ahead.bfloat16() @ whitener).float()).bfloat16() @ whitener
            values.sub_(change, alpha=rate)
            values.grad = None


def _orthogonal(matrix: Tensor) -> Tensor:
    """The same directions, all equally strong, with entries of about 1."""
    if not matrix.any():  # the first half of a new LoRA has no gradient yet
        return matrix
    if len(matrix) > matrix.shape[1]:
        return _orthogonal(matrix.T).T
    return _inverse_root(matrix @ matrix.T, 1e-4) @ matrix / matrix.square().mean().sqrt()


def _inverse_root(product: Tensor, damping: float) -> Tensor:
    spread, directions = torch.linalg.eigh(product)
    return directions * (spread / spread.mean() + damping).rsqrt() @ directions.T
