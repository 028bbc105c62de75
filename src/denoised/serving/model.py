"""The HTTP process's half of the model: its header, template and tokeniser."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from denoised.chat.images import MARK, GivenImage
from denoised.chat.prompts import Chat, Renderer
from denoised.chat.syntax import syntax_of
from denoised.chat.template import NAMED_TEMPLATES, PLAIN_TEMPLATE, RESERVED_NAMES, ChatTemplate
from denoised.chat.tokenizer import Tokenizer
from denoised.decoding.prompt import Prompt
from denoised.engine.decoders import TextTools
from denoised.errors import InvalidRequest, StartupError
from denoised.grammar.compiler import Compiler
from denoised.grammar.validator import Validator
from denoised.models.description import Description, describe
from denoised.models.vision import projector_for
from denoised.runtime.gguf_file import Source
from denoised.serving.healing import Healer
from denoised.serving.request import PromptSource
from denoised.serving.vision import Vision
from denoised.settings import Settings
from denoised.settings.text_files import read_text


class Model:
    def __init__(self, description: Description, settings: Settings) -> None:
        self.description = description
        self._continues = settings.prefill_assistant
        self.reads_option_lists = description.file.metadata.get(
            "diffusion.reads_option_lists", True
        )
        self.name = settings.alias or description.name
        self.created = int(description.file.parts[0].opened.st_mtime)
        vocabulary = description.load_vocabulary()
        self.traits = description.traits(vocabulary, settings.mask_token, settings.shift_logits)
        self.template = ChatTemplate(
            _template_source(description, settings),
            bos=vocabulary.spelling(vocabulary.bos),
            eos=vocabulary.spelling(vocabulary.eos),
        )
        self.tokenizer = Tokenizer(vocabulary, self.template.source)
        self.healer = Healer(self.tokenizer, self.traits)
        projector = projector_for(description, settings)
        self.vision = Vision(projector, self.tokenizer, settings) if projector else None
        self.syntax = description.family.syntax or syntax_of(self.template.source)
        markers = self.tokenizer.markers
        self.renderer = Renderer(self.template, self.syntax, markers, _variables(settings))
        if not self.renderer.has_tools:
            self.syntax = replace(self.syntax, calls=None)
        most_bytes = settings.max_schema_kb << 10
        self.compiler = Compiler(self.syntax, markers.tokens, most_bytes, settings.schema_timeout)
        self.validator = Validator(settings.schema_timeout)
        empty_thoughts = [channel.empty for channel in self.syntax.thoughts[:1]]
        blanks = [*empty_thoughts, " ", "\n", "\n\n"]
        self.blank_tokens = frozenset(
            token for text in blanks for token in self.tokenizer.encode(text, add_bos=False)
        )

    def text_tools(self) -> TextTools:
        """Returns what the engine needs for grammars and thinking budgets."""
        load = partial(_tokenizer, self.description.file.parts, self.template.source)
        return TextTools(load, self.syntax, self.traits)

    def with_defaults(self, chat: Chat) -> Chat:
        return chat if chat.continues is not None else replace(chat, continues=self._continues)

    def render(self, chat: Chat) -> list[str]:
        return self.renderer.render(self.with_defaults(chat))

    def encode(
        self,
        prompt: PromptSource,
        at_most: int,
        images: Sequence[GivenImage] = (),
        *,
        add_bos: bool = True,
    ) -> Prompt:
        """`images` are those that the marks in the prompt stand for."""
        if isinstance(prompt, list):
            tokens = self.known(prompt, "prompt")
        elif isinstance(prompt, tuple):
            tokens = self._mixed(prompt, add_bos=add_bos)
        else:
            texts = self.render(prompt) if isinstance(prompt, Chat) else [prompt]
            if self.vision and images and any(map(MARK.search, texts)):
                return self.vision.prompt("".join(texts), images, add_bos=add_bos, at_most=at_most)
            tokens = self.tokenizer.encode(*texts, add_bos=add_bos, at_most=at_most)
        bos = self.tokenizer.vocabulary.bos
        if not tokens and bos is not None:
            tokens = [bos]
        if not tokens:
            raise InvalidRequest("prompt: this model cannot start from nothing", param="prompt")
        return Prompt(np.array(tokens, np.int32))

    def _mixed(self, parts: tuple[int | str, ...], *, add_bos: bool) -> list[int]:
        tokens: list[int] = []
        for part in parts:
            if isinstance(part, int):
                tokens.append(part)
            else:
                tokens += self.tokenizer.encode(part, add_bos=add_bos and not tokens)
        return self.known(tokens, "prompt")

    def known(self, tokens: list[int], param: str) -> list[int]:
        size = self.traits.vocabulary_size
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            raise InvalidRequest(f"{param}: token ids run from 0 to {size - 1}", param=param)
        return tokens


def _tokenizer(source: Source, template: str) -> Tokenizer:
    return Tokenizer(describe(source).load_vocabulary(), template)


def _template_source(description: Description, settings: Settings) -> str:
    if not settings.chat_template:
        return PLAIN_TEMPLATE
    if path := settings.chat_template_file:
        source = read_text(path, "--chat-template-file")
        if not source.strip():
            raise StartupError(
                f"--chat-template-file {path} is empty; write a Jinja template in it"
            )
        return source
    given = settings.chat_template_text
    if given is None:
        return description.chat_template or PLAIN_TEMPLATE
    if given not in NAMED_TEMPLATES and "{" not in given:
        raise StartupError(
            f"--chat-template takes Jinja source or one of {', '.join(NAMED_TEMPLATES)}, "
            f"not {given!r}: no supported model was trained on any other named template"
        )
    return NAMED_TEMPLATES.get(given, given)


def _variables(settings: Settings) -> dict[str, Any]:
    given = settings.chat_template_kwargs or {}
    if reserved := RESERVED_NAMES & given.keys():
        raise StartupError(
            f"--chat-template-kwargs: {min(reserved)} is the server's own variable "
            "and cannot be overridden; remove it"
        )
    if settings.reasoning == "auto":
        return given
    return {"enable_thinking": settings.reasoning == "on"} | given
