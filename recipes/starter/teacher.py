"""The base model's greedy replies, with the keys and values that a draft will attend to."""

from typing import TypedDict

import torch
from torch import Tensor
from torch.nn import functional as F

from denoised.fetch import smol
from recipes.starter.network import Attend, Network, rotation

_RESCORED = 4  # BF16 cannot tell close logits apart, so the best few are computed again in F32


class Reply(TypedDict):
    tokens: list[int]  # with the prompt's
    hidden: Tensor  # the rows that predicted the reply's tokens
    cache: Tensor  # [layers, keys and values, heads, all positions but the last, head size]


@torch.no_grad()
def answer(network: Network, prompts: list[list[int]], limit: int) -> list[Reply]:
    """Finished replies leave the batch, so they are returned in the order in which they end."""
    longest, done, head = max(map(len, prompts)), 0, network.head.bfloat16()
    padding = torch.tensor([longest - len(prompt) for prompt in prompts])
    tokens = torch.tensor([[smol.END] * (longest - len(prompt)) + prompt for prompt in prompts])
    shape = (smol.LAYERS, 2, len(prompts), smol.KV_HEADS, longest + limit, smol.HEAD_SIZE)
    cache = torch.empty(shape, dtype=torch.bfloat16)
    running, replies = [(list(prompt), list[Tensor]()) for prompt in prompts], list[Reply]()
    while running:
        hidden = network(tokens.flatten(), _attention(cache, padding, done, *tokens.shape))
        hidden, done = hidden.unflatten(0, tokens.shape)[:, -1].clone(), done + tokens.shape[1]
        likeliest = F.linear(hidden, head).topk(_RESCORED).indices
        chosen = (network.head[likeliest] @ hidden.float()[:, :, None]).argmax(1)
        for row, token in reversed(list(enumerate(likeliest.gather(1, chosen)[:, 0].tolist()))):
            written, rows = running[row]
            written.append(token)
            rows.append(hidden[row])
            if token == smol.END or len(rows) == limit:
                own, last = cache[:, :, row, :, padding[row] : done].clone(), len(running) - 1
                replies.append(Reply(tokens=written, hidden=torch.stack(rows), cache=own))
                if len(rows) < limit:
                    cache[:, :, row], padding[row] = cache[:, :, last], padding[last]
                running[row] = running[last]
                running.pop()
        tokens = torch.tensor([written[-1:] for written, _ in running])
    return replies


def _attention(cache: Tensor, padding: Tensor, done: int, batch: int, width: int) -> Attend:
    key, row = torch.arange(done + width), torch.arange(done, done + width)[:, None]
    turn = rotation((row.T - padding[:batch, None]).flatten())
    sees = (key <= row) & (key >= padding[:batch, None, None, None]) | (key == row)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.unflatten(0, (batch, width)).transpose(1, 2) for x in (turn(q), turn(k), v))
        keys, values = cache[layer, :, :batch, :, : done + width]
        keys[:, :, done:], values[:, :, done:] = k, v
        if done:  # heads that share keys stand in for rows, so each key is read once
            grouped = q.reshape(batch, smol.KV_HEADS, -1, smol.HEAD_SIZE)
            return F.scaled_dot_product_attention(grouped, keys, values, sees)
        mixed = F.scaled_dot_product_attention(q, keys, values, sees, enable_gqa=True)
        return mixed.transpose(1, 2).flatten(0, 1)

    return attend
