"""The base model's greedy answers. Finished ones leave the batch, which `generate` cannot do."""

import torch
from torch.nn import functional as F

from denoised.fetch import smol
from scripts.starter.network import rotation


@torch.inference_mode()
def answer(network, prompts, limit):
    """An answer that ended has the end token last."""
    longest, done = max(map(len, prompts)), 0
    padding = torch.tensor([longest - len(prompt) for prompt in prompts])
    tokens = torch.tensor([[smol.END] * (longest - len(prompt)) + prompt for prompt in prompts])
    shape = (smol.LAYERS, 2, len(prompts), smol.KV_HEADS, longest + limit, smol.HEAD_SIZE)
    cache = torch.empty(shape)
    answers = [[] for _ in prompts]
    running = list(answers)
    for _ in range(limit):
        hidden = network(tokens.flatten(), _attention(cache, padding, done, *tokens.shape))
        best = network.logits(hidden.unflatten(0, tokens.shape)[:, -1]).argmax(1).tolist()
        done += tokens.shape[1]
        for row in reversed(range(len(running))):
            running[row].append(best[row])
            if best[row] == smol.END:
                cache[:, :, row] = cache[:, :, len(running) - 1]
                padding[row], running[row] = padding[len(running) - 1], running[-1]
                running.pop()
        if not running:
            break
        tokens = torch.tensor([each[-1:] for each in running])
    return answers


def _attention(cache, padding, done, batch, width):
    turn = rotation(torch.arange(done, done + width).repeat(batch))
    key, row = torch.arange(done + width), torch.arange(done, done + width)[:, None]
    sees = (key <= row) & (key >= padding[:batch, None, None, None]) | (key == row)

    def attend(layer, q, k, v):
        q, k, v = (x.unflatten(0, (batch, width)).transpose(1, 2) for x in (turn(q), turn(k), v))
        keys, values = cache[layer, :, :batch, :, : done + width]
        keys[:, :, done:], values[:, :, done:] = k, v
        if done:  # heads that share keys stand in for rows, so each key is read once
            grouped = q.reshape(batch, smol.KV_HEADS, -1, smol.HEAD_SIZE)
            return F.scaled_dot_product_attention(grouped, keys, values, sees)
        mixed = F.scaled_dot_product_attention(q, keys, values, sees, enable_gqa=True)
        return mixed.transpose(1, 2).flatten(0, 1)

    return attend
