"""A DiffusionGemma whose replies a function writes. Everything else in its server is real."""

import json
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from denoised.chat.tokenizer import Tokenizer
from denoised.decoding.decoder import Setup
from denoised.decoding.reply import NO_PREVIEW, Preview
from denoised.decoding.task import GenerateTask
from denoised.engine.decoders import Decoders
from denoised.fetch.starter import base_folder
from denoised.steps.segment import Steps
from harness.cases import DATA
from harness.ggufs import toy_vocabulary
from harness.ggufs.tiny import rewrite
from harness.ggufs.vision import with_image_tokens, write_random_projector

Script = Callable[[str], str]  # from a prompt to its reply, both with their markers

_CANVAS = 256


def write_files(folder: Path, context: int) -> tuple[Path, Path]:
    """Returns the toy model and a projector. It gets a real vocabulary, so prompts are as long."""
    toy = DATA / "toy-canvas.gguf"
    width = gguf.GGUFReader(toy).fields["diffusion-gemma.embedding_length"].contents()
    ids = json.loads((base_folder() / "vocab.json").read_bytes())
    _, *merges = (base_folder() / "merges.txt").read_text("utf-8").splitlines()
    control, user_defined = toy_vocabulary.CONTROL, toy_vocabulary.USER_DEFINED
    markers = control + user_defined  # they replace that vocabulary's own
    tokens = [*markers, *sorted(ids, key=ids.__getitem__)[len(markers) :]]
    tokens += [f"unused{index}" for index in range(3)]
    kinds = [gguf.TokenType.CONTROL] * len(control)
    kinds += [gguf.TokenType.USER_DEFINED] * len(user_defined)
    kinds += [gguf.TokenType.NORMAL] * (len(tokens) - len(kinds))
    keys = {
        "diffusion-gemma.context_length": context,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": list(map(int, kinds)),
        "tokenizer.ggml.merges": merges,
    }
    table = np.random.default_rng(0).normal(0, 0.02, (len(tokens), width)).astype(np.float32)
    blind = rewrite(toy, folder / "blind.gguf", {"token_embd.weight": table}, keys)
    unused = list(range(len(tokens) - 3, len(tokens)))
    model = with_image_tokens(blind, folder / "scripted.gguf", unused)
    return model, write_random_projector(folder / "mmproj.gguf", width)


def install(name: str) -> None:
    """For a server's prelude. `name` is that of a `Script`, as in `module:function`."""
    script = pkgutil.resolve_name(name)

    def new(decoders: Decoders, task: Any, setup: Setup, budget: object = None) -> Any:
        assert decoders.text
        return _ScriptedDecoder(task, setup, decoders.text.tokenizer, script)

    Decoders.new = new  # type: ignore[assignment, method-assign]


class _ScriptedDecoder:
    def __init__(
        self, task: GenerateTask[Any], setup: Setup, tokenizer: Tokenizer, script: Script
    ) -> None:
        self.reply = task.new_reply()
        self._task = task
        self._prefilled = setup.prefilled
        text = script(tokenizer.decode(task.prompt.tokens.tolist()))
        self._tokens = tokenizer.encode(text, add_bos=False)

    def steps(self) -> Steps:
        """Prefills as the real decoder does: the prompt, and then each finished canvas."""
        while not self.reply.finish:
            known = self._task.prompt.extended(self.reply.tokens)
            yield from self._task.prefill(known.tokens, self._prefilled)
            self._prefilled = len(known)
            self.reply.extend(self._tokens[len(self.reply.tokens) :][:_CANVAS])

    def preview(self) -> Preview:
        return NO_PREVIEW
