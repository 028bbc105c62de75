"""Makes each job's decoder, with its grammar and its thinking budget."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from denoised.chat.parser import ParseOptions, ReplyParser
from denoised.chat.syntax import Syntax
from denoised.chat.tokenizer import Tokenizer
from denoised.decoding.constrained import Matcher
from denoised.decoding.decisions import DecisionDecoder
from denoised.decoding.decoder import Decoder, Setup
from denoised.decoding.healing import HealingDecoder
from denoised.decoding.likelihoods import LikelihoodDecoder
from denoised.decoding.method import Method
from denoised.decoding.task import DecideTask, GenerateTask, ScoreTask, Task, Traits
from denoised.decoding.thinking import BudgetDecoder
from denoised.errors import InvalidRequest
from denoised.grammar.bad_words import BadWordsMatcher
from denoised.grammar.matchers import Matchers


@dataclass(frozen=True, kw_only=True)
class ThinkingBudget:
    tokens: int
    message: str  # joins a thought that is cut
    parsing: ParseOptions
    answer_grammar: str | None  # of what follows such a thought


@dataclass
class TextTools:
    """What grammars and thinking budgets need. The engine loads the vocabulary for itself."""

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

    def matcher(self, task: GenerateTask[Any], grammar: str | None) -> Matcher | None:
        if task.banned_endings:
            size = self.traits.vocabulary_size
            return BadWordsMatcher(task.banned_endings, self.tokenizer.piece, size)
        return self.matchers.matcher(grammar) if grammar else None


@dataclass(frozen=True)
class Decoders:
    method: Method[Any]
    text: TextTools | None = None  # benchmarks, which have only token ids, leave it out

    def load(self) -> None:
        if self.text:
            self.text.load()

    def new(self, task: Task[Any], setup: Setup, budget: ThinkingBudget | None = None) -> Decoder:
        for_reply = partial(self._for_reply, budget)
        if isinstance(task, GenerateTask):
            return for_reply(task, setup)
        if not self.method.scorer:
            raise InvalidRequest("this model gives no scores, only text")
        scorer = self.method.scorer(task, setup.prefilled)
        if isinstance(task, DecideTask):
            return DecisionDecoder(task, scorer)
        assert isinstance(task, ScoreTask)
        return LikelihoodDecoder(task, setup, scorer, for_reply)

    def _for_reply(
        self, budget: ThinkingBudget | None, task: GenerateTask[Any], setup: Setup
    ) -> Decoder:
        if task.is_infill and self.text:
            return self.method.decoder(task, replace(setup, spelling=self.text.tokenizer))
        if task.healing:
            for_reply = partial(self._for_reply, budget)
            return HealingDecoder(task, setup, plain=self.method.decoder, for_reply=for_reply)
        if not (task.grammar or task.banned_endings or budget):
            return self.method.decoder(task, setup)
        assert self.text, "grammars and thinking budgets need the vocabulary"
        setup = replace(setup, matcher=self.text.matcher(task, task.grammar))
        if not budget:
            return self.method.decoder(task, setup)
        return BudgetDecoder(
            task,
            setup,
            new_decoder=self.method.decoder,
            counter=_ThoughtCounter(self.text, budget, task),
            answer_matcher=partial(self.text.matcher, task, budget.answer_grammar),
        )


class _ThoughtCounter:
    def __init__(self, text: TextTools, budget: ThinkingBudget, task: Task[Any]) -> None:
        self._tokenizer = text.tokenizer
        self._parser = ReplyParser(text.tokenizer, text.syntax, budget.parsing, task.prompt.tokens)
        self._message = budget.message
        self._left = budget.tokens

    def read(self, token: int) -> None:
        if self._parser.in_thought:
            self._left -= 1
        self._parser.feed([token])

    def ending(self) -> list[int]:
        channel = self._parser.thinking
        if self._left > 0 or not self._parser.in_thought or not channel:
            return []
        text = self._tokenizer.markers.escape(self._message) + channel.close
        return self._tokenizer.encode(text, add_bos=False)
