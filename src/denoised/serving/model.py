"""The HTTP process's half of the model: its header, template and tokeniser."""

from functools import partial
from typing import Any

import numpy as np

from denoised.chat.conversation import tidy, without_system
from denoised.chat.schemas import Simplifier
from denoised.chat.syntax import syntax_of
from denoised.chat.template import PLAIN_TEMPLATE, ChatTemplate
from denoised.chat.tokenizer import Tokenizer
from denoised.engine.decoders import Decoders
from denoised.errors import InvalidRequest
from denoised.grammar.compiler import Compiler
from denoised.models.description import Description, describe
from denoised.runtime.gguf_file import Source
from denoised.serving.request import Chat, Prompt
from denoised.settings import Settings
from denoised.settings.text_files import read_text
from denoised.steps import Ints


class Model:
    def __init__(self, description: Description, settings: Settings) -> None:
        self.description = description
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
        self.syntax = description.family.syntax or syntax_of(self.template.source)
        limits = settings.max_schema_kb << 10, settings.schema_timeout
        self.compiler = Compiler(self.syntax, self.tokenizer.markers.tokens, *limits)
        empty_thoughts = [each.open + each.label + each.close for each in self.syntax.thoughts[:1]]
        blanks = [*empty_thoughts, " ", "\n", "\n\n"]
        self.blank_tokens = frozenset(
            token for text in blanks for token in self.tokenizer.encode(text, add_bos=False)
        )
        self._usual_variables = {
            "on": {"enable_thinking": True},
            "off": {"enable_thinking": False},
            "auto": {},
        }[settings.reasoning]

    def decoders(self) -> Decoders:
        """Returns what the engine needs for grammars and thinking budgets."""
        load = partial(_tokenizer, self.description.file.parts, self.template.source)
        return Decoders(load, self.syntax, self.traits)

    def may_think(self, chat: Chat) -> bool:
        return (self._usual_variables | chat.variables).get("enable_thinking") is not False

    def render(self, chat: Chat) -> list[str]:
        """Returns the prompt in parts. Markers in the user's text stay escaped in them."""
        escape = self.tokenizer.markers.escape
        messages = escape(tidy(chat.messages, self.syntax))
        variables = self._usual_variables | escape(chat.variables)
        if chat.tools:
            variables["tools"] = escape(self._tools(chat.tools))
        try:
            return self.template.render_in_parts(messages, variables)
        except InvalidRequest:
            if messages[0]["role"] != "system":
                raise
            return self.template.render_in_parts(without_system(messages), variables)

    def encode(self, prompt: Prompt, at_most: int) -> Ints:
        if isinstance(prompt, list):
            tokens = self.known(prompt, "prompt")
        else:
            texts = self.render(prompt) if isinstance(prompt, Chat) else [prompt]
            tokens = self.tokenizer.encode(*texts, at_most=at_most)
        if not tokens and (bos := self.tokenizer.vocabulary.bos) is not None:
            tokens = [bos]
        if not tokens:
            raise InvalidRequest("prompt: this model cannot start from nothing", param="prompt")
        return np.array(tokens, np.int32)

    def known(self, tokens: list[int], param: str) -> list[int]:
        size = self.traits.vocabulary_size
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            raise InvalidRequest(f"{param}: token ids run from 0 to {size - 1}", param=param)
        return tokens

    def _tools(self, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if not self.syntax.calls or "tools" not in self.template.source:
            raise InvalidRequest(
                "tools: this model's chat template has no way to call tools; leave them out",
                param="tools",
            )
        if self.syntax.plain_schemas:
            simplifier = Simplifier()
            tools = [
                tool | {"parameters": simplifier.simplify(tool["parameters"])} for tool in tools
            ]
        return [{"type": "function", "function": tool} for tool in tools]


def _tokenizer(source: Source, template: str) -> Tokenizer:
    return Tokenizer(describe(source).load_vocabulary(), template)


def _template_source(description: Description, settings: Settings) -> str:
    if not settings.chat_template:
        return PLAIN_TEMPLATE
    if settings.chat_template_file:
        return read_text(settings.chat_template_file, "--chat-template-file")
    return description.chat_template or PLAIN_TEMPLATE
