"""Each block, window and tail: its cost at LLaDA-8B's widths, and smol-masked's answers.

That model decides the rows of each step, and scripts.speed.steps gives their price.
Usage: .venv/bin/python -m scripts.speed.schedules
"""

from collections.abc import Iterator
from statistics import mean

from denoised.chat.prompts import Chat
from denoised.cli.eval.grading import is_right
from denoised.decoding.task import Task
from denoised.fetch.starter import masked_starter_path
from denoised.models.description import describe
from denoised.serving.model import Model
from denoised.settings import Settings
from denoised.tables import table
from denoised.telemetry.logs import configure_logs
from scripts.starter.held_out import FACT_LIMIT, FACTS
from scripts.support.backends import decode, decoder_for, loaded

MS_A_STEP, MS_A_ROW, LONGER_PROMPT = 24, 2.9, 180  # the last is added to each full pass
_FACT_CHARACTERS = 120
SCHEDULES = [(16, 4, 24), (16, 8, 24), (16, 4, 8), (32, 4, 24), (32, 4, 8), (32, 8, 24)]


def rows() -> Iterator[list[object]]:
    model = Model(description := describe(masked_starter_path()), Settings())
    chats = (Chat([{"role": "user", "content": each}], [], {}) for each in FACTS)
    prompts = [model.encode(chat, 256) for chat in chats]
    with loaded(masked_starter_path(), threads=1) as (backend, context):
        for block, window, tail in SCHEDULES:
            options = Settings(block_length=block, window_length=window, tail_length=tail)
            right, tokens, ms = [], 0, 0.0
            for prompt, wanted in zip(prompts, FACTS.values(), strict=True):
                decoder = decoder_for(
                    Task(prompt, FACT_LIMIT, 0, description.method(options), model.traits)
                )
                for step in decode(decoder, lambda each: backend.run([(context, each)])[0]):
                    ms += MS_A_STEP + MS_A_ROW * (
                        len(step.tokens) + LONGER_PROMPT * (not step.start)
                    )
                text = model.tokenizer.decode(decoder.reply.tokens)
                right.append(is_right(text[:_FACT_CHARACTERS], wanted, "contains"))
                tokens += len(decoder.reply.tokens)
            yield [block, window, tail, f"{mean(right):.0%}", f"{ms / tokens:.0f}"]


if __name__ == "__main__":
    configure_logs("warning")
    print(table(["Block", "Window", "Tail", "Right", "ms a token"], rows()))
