"""Makes each job's decoder, with its grammar and its thinking budget."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

from denoised.chat.parser import ParseOptions, ReplyParser
from denoised.chat.syntax import Syntax
from denoised.chat.tokenizer import Tokenizer
from denoised.decoding.constrained import Matcher
from denoised.decoding.decisions import DecisionDecoder, LikelihoodDecoder
from denoised.decoding.method import Decoder, Setup
from denoised.decoding.task import Task, Traits
from denoised.decoding.thinking import BudgetDecoder
from denoised.grammar.bad_words import BadWordsMatcher
from denoised.grammar.matchers import Matchers


@dataclass(frozen=True, kw_only=True)
class ThinkingBudget:
    tokens: int
    message: str  # joins a thought that is cut
    parsing: ParseOptions
    answer_grammar: str | None  # of what follows such a thought


@dataclass
class Decoders:
    """It is sent to the engine, which reads the vocabulary itself."""

    load_tokenizer: Callable[[], Tokenizer]
    syntax: Syntax
    traits: Traits

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.load_tokenizer()

    @cached_property
    def matchers(self) -> Matchers:
        return Matchers(self.tokenizer, self.syntax, self.traits)

    def load(self) -> None:
        """Indexes the vocabulary, which takes seconds, so that no running request waits for it."""
        _ = self.tokenizer
        with suppress(Exception):  # if llguidance refuses it, only requests with a grammar fail
            _ = self.matchers

    def new(self, task: Task, setup: Setup, budget: ThinkingBudget | None) -> Decoder:
        if task.forms:
            return DecisionDecoder(task, setup)
        if task.likelihood:
            for_reply = partial(self._for_reply, task, budget)
            return LikelihoodDecoder(task, task.likelihood, setup, for_reply)
        return self._for_reply(task, budget, setup)

    def _for_reply(self, task: Task, budget: ThinkingBudget | None, setup: Setup) -> Decoder:
        setup = replace(setup, matcher=self._matcher(task, task.grammar))
        if not budget:
            return task.method.decoder(task, setup)
        parser = ReplyParser(self.tokenizer, self.syntax, budget.parsing, task.prompt)
        counter = _ThoughtCounter(parser, self.tokenizer, budget)
        return BudgetDecoder(
            task, setup, counter, partial(self._matcher, task, budget.answer_grammar)
        )

    def _matcher(self, task: Task, grammar: str | None) -> Matcher | None:
        if endings := task.banned_endings:
            return BadWordsMatcher(endings, self.tokenizer.piece, self.traits.vocabulary_size)
        return self.matchers.matcher(grammar) if grammar else None


class _ThoughtCounter:
    def __init__(self, parser: ReplyParser, tokenizer: Tokenizer, budget: ThinkingBudget) -> None:
        self._parser, self._tokenizer, self._message = parser, tokenizer, budget.message
        self._left = budget.tokens

    def read(self, token: int) -> None:
        self._left -= self._parser.in_thought
        self._parser.feed([token])

    def ending(self) -> list[int]:
        if self._left > 0 or not (self._parser.in_thought and (channel := self._parser.thinking)):
            return []
        text = self._tokenizer.markers.escape(self._message) + channel.close
        return self._tokenizer.encode(text, add_bos=False)
