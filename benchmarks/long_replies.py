"""Long replies that make their contexts grow, for the checks of memory on the CPU and on CUDA."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.server import Server

Json = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class LongReply:
    prompt_tokens: int
    reply_tokens: int
    fields: Json = field(default_factory=dict)

    def send(self, server: Server, seed: int = 0) -> Json:
        """Returns the audit record. Raises unless the reply has its whole length."""
        prompt = np.random.default_rng(seed).integers(100, 250, self.prompt_tokens).tolist()
        body = {"prompt": prompt, "max_tokens": self.reply_tokens, "ignore_eos": True, "seed": seed}
        response = server.http.post("/v1/completions", json=body | self.fields, timeout=None)
        written = response.raise_for_status().json()["usage"]["completion_tokens"]
        if written != self.reply_tokens:
            raise RuntimeError(f"a reply ended after {written} of {self.reply_tokens} tokens")
        record: Json = server.closing_record(response)
        return record

    def send_at_once(self, server: Server, count: int) -> list[Json]:
        """Each request has a prompt of its own."""
        with ThreadPoolExecutor(count) as clients:
            return list(clients.map(lambda seed: self.send(server, seed), range(count)))
