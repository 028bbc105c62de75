"""The arithmetic of memory: what the model and the pool take, and what a request costs."""

from dataclasses import dataclass

from denoised.admission.gate import Rules
from denoised.footprint import MIB, Bytes, Footprint

_MARGIN = 512 * MIB


@dataclass(frozen=True)
class Budget:
    footprint: Footprint
    limits: Bytes
    pool_size: int
    pool_tokens: int

    @property
    def pool(self) -> Bytes:
        return self.footprint.pool(self.pool_size, self.pool_tokens)

    def cost(self, context_tokens: int, needed_tokens: int, *, pooled: bool) -> Bytes:
        if pooled:
            return Bytes()
        standing = self.footprint.scratch.at(self.pool_tokens if self.pool_size else 0)
        scratch = self.footprint.scratch.at(needed_tokens) - standing
        return self.footprint.context.at(context_tokens) + scratch

    def rules(self) -> Rules:
        margins = Bytes(dict.fromkeys(self.limits, _MARGIN))
        left = self.limits - self.footprint.weights - self.pool - margins
        return Rules(left, _MARGIN, self.pool_size, max_waiting=128)
