"""Trains the toy canvas model of the tests on the exchanges in toy-canvas.cases.json.

Usage: .venv/bin/python -m recipes.gemma.train_toy      (needs the `train` extra)
"""

import json
import random
import re
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

from denoised.chat.template import ChatTemplate
from denoised.chat.tokenizer import Tokenizer
from denoised.runtime.vocabulary import Vocabulary
from denoised.telemetry.logs import configure_logs
from harness.ggufs import toy_vocabulary
from harness.ggufs.gemma_layout import Sizes
from harness.ggufs.toy_vocabulary import TEMPLATE
from recipes.gemma.small_model import build, export

DATA = Path(__file__).parents[2] / "tests" / "data"
SIZES = Sizes(
    vocabulary=toy_vocabulary.SIZE, context=16384, canvas=16, width=96, inner=192,
    sliding=(True, False, True, False), window=16, heads=4,
    sliding_kv_heads=2, sliding_head=32, global_kv_heads=1, global_head=64,
    experts=4, experts_used=2, expert_inner=32,
)  # fmt: skip
STEPS, BATCH, PEAK_RATE = 2000, 12, 2e-3
# A thought that its budget cut short after this many tokens, and what the server adds to it.
CUT_THOUGHTS = [(0, ""), (6, ""), (6, " Time is up.")]


def render(request):
    messages, name = json.loads(json.dumps(request["messages"])), None
    for message in messages:
        for call in message.get("tool_calls", []):
            name = call["function"]["name"]
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        message["name"] = name
    variables = {"tools": request.get("tools"), **request.get("chat_template_kwargs", {})}
    return ChatTemplate(TEMPLATE, bos="<bos>").render(messages, variables)


def exchanges(cases, tokenizer):
    first_byte = len(toy_vocabulary.CONTROL + toy_vocabulary.USER_DEFINED)

    def encode(text):
        parts = re.split(r"<0x(..)>", text)
        encoded = (
            [first_byte + int(part, 16)] if index % 2 else tokenizer.encode(part, add_bos=False)
            for index, part in enumerate(parts)
        )
        return [token for tokens in encoded for token in tokens]

    for case in cases:
        prompt, reply = encode(render(case["request"])), encode(case["model_writes"])
        yield prompt, reply
        if case["name"] == "thinking":
            for kept, message in CUT_THOUGHTS:
                thought = reply[:kept] or encode("<|channel>thought\n")
                yield prompt + thought + encode(f"{message}<channel|>"), encode("Maybe 12.<turn|>")


def canvases(prompt, reply):
    reply = reply + [0] * (-len(reply) % SIZES.canvas)
    for start in range(0, len(reply), SIZES.canvas):
        yield prompt + reply[:start], reply[start : start + SIZES.canvas]


def loss_of(model, batch):
    longest = max(len(prefix) for prefix, _ in batch)
    prefixes = torch.tensor([[0] * (longest - len(prefix)) + prefix for prefix, _ in batch])
    real = torch.tensor(
        [[i >= longest - len(prefix) for i in range(longest)] for prefix, _ in batch]
    )
    clean = torch.tensor([canvas for _, canvas in batch])
    cache = model.model.encoder(input_ids=prefixes, attention_mask=real).cache
    seen = torch.nn.functional.pad(real, (0, SIZES.canvas), value=True)
    # The first step of a canvas sees pure noise; a later one also what the last step thought.
    total, thought = 0, None
    for kept in (torch.zeros(len(batch), 1), torch.rand(len(batch), 1) * 1.2):
        noise = torch.randint_like(clean, SIZES.vocabulary)
        logits = model(
            decoder_input_ids=torch.where(torch.rand(clean.shape) < kept, clean, noise),
            cache=cache,
            decoder_attention_mask=seen,
            self_conditioning_logits=thought,
        ).logits
        total += torch.nn.functional.cross_entropy(logits.flatten(0, 1), clean.flatten())
        thought = logits.detach() / 0.8
    return total / 2


def train(model, examples):
    optimiser = torch.optim.AdamW(model.parameters(), PEAK_RATE, betas=(0.9, 0.98), weight_decay=0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, PEAK_RATE, total_steps=STEPS, pct_start=0.05, cycle_momentum=False
    )
    for step in range(STEPS):
        loss = loss_of(model, random.sample(examples, BATCH))
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        if step % 100 == 99:
            print(f"step {step + 1}: loss {loss.item():.5f}", flush=True)


def main():
    configure_logs("warning")
    random.seed(0)
    torch.manual_seed(0)
    cases = json.loads((DATA / "toy-canvas.cases.json").read_text())
    text = "".join(render(case["request"]) + case["model_writes"] for case in cases)
    plain, merges = toy_vocabulary.learn(text)
    vocabulary = partial(
        toy_vocabulary.add_vocabulary, plain=plain, merges=merges, template=TEMPLATE
    )
    model = build(SIZES)
    with tempfile.TemporaryDirectory() as folder:
        export(model, SIZES, untrained := Path(folder) / "untrained.gguf", vocabulary)
        tokenizer = Tokenizer(Vocabulary(untrained, "gemma4"), TEMPLATE)
    train(model, [each for pair in exchanges(cases, tokenizer) for each in canvases(*pair)])
    export(model, SIZES, DATA / "toy-canvas.gguf", vocabulary, np.float16)


if __name__ == "__main__":
    main()
