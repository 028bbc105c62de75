"""Which texts the starter is trained on, and which span of each is masked."""

import random
import re
from dataclasses import dataclass

from denoised.fetch import smol
from scripts.starter import drills, prompts, text

BLOCK, TAIL = 8, 24  # the server's defaults on a CPU
_SENTENCE = re.compile(r"(?:^|(?<=[.!?] ))[A-Z][^.!?\n]{25,110}[.!?]")
_MIX = {"answer": 0.46, "drill": 0.48, "hole": 0.06}


@dataclass(frozen=True)
class Lesson:
    kind: str
    tokens: list[int]  # the whole truth
    start: int  # the first masked position
    end: int  # a hole's end; a reply's masks go on for ever
    last: int  # the last position that decoding must reach


class Lessons:
    """Lesson n depends on the seed and n alone, so a run can be resumed."""

    def __init__(self, chats, seed):
        self._seed = seed
        self._chats = random.Random(seed).sample(chats, len(chats))
        self._pairs = [chat for chat in self._chats if len(chat) == 2]
        self._prose = [
            chat[-1]["content"] for chat in self._chats if len(chat[-1]["content"]) > 120
        ]
        found = (each for reply in self._prose for each in _SENTENCE.findall(reply))
        self._sentences = [each for each in found if len(each.split()) > 4]

    def __getitem__(self, number):
        rng = random.Random(f"{self._seed} {number}")
        (kind,) = rng.choices(list(_MIX), _MIX.values())
        if kind == "hole":
            return self._hole(rng)
        chat = self._chats[number % len(self._chats)]
        if kind == "drill":
            chat = drills.draw(rng, self._sentences)
        *asked, answer = self._with_history(chat, rng)
        prompt, reply = text.encode_chat(asked), [*text.encode(answer["content"]), smol.END]
        skipped = rng.randrange(0, len(reply), BLOCK) if rng.random() < 0.25 else 0
        tokens = prompt + reply + [smol.END] * 2 * (BLOCK + TAIL)
        return Lesson(kind, tokens, len(prompt) + skipped, len(tokens), len(prompt + reply) - 1)

    def _with_history(self, chat, rng):
        if len(chat) > 2:
            return chat
        (turns,) = rng.choices([0, 1, 3, 8], [90, 6.5, 2, 1.5])
        system = [prompts.message("system", prompts.fill(prompts.SYSTEM, rng))]
        earlier = [each for pair in rng.sample(self._pairs, turns) for each in pair]
        return system * (rng.random() < 0.05) + earlier + chat

    def _hole(self, rng):
        """A hole may be longer than what is missing; end tokens fill the rest."""
        tokens = text.encode(rng.choice(self._prose))[:64]
        start = rng.randint(3, len(tokens) - 4)
        stop = min(start + rng.randint(1, 12), len(tokens) - 2)
        spare = [smol.END] * rng.choice([0, rng.randint(1, 16)])
        filled = tokens[:stop] + spare + tokens[stop:]
        return Lesson("hole", filled, start, stop + len(spare), stop - (not spare))
