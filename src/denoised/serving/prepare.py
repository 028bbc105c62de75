"""Turns a resolved request into the engine's tasks: it tokenises the prompts, and sizes them."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from denoised.admission.budget import host_arrays
from denoised.admission.sizing import Size, Sizer
from denoised.chat.parser import ParseOptions, ReplyParser
from denoised.chat.prompts import Chat
from denoised.chat.syntax import TAGGED
from denoised.chat.tagged import Signature, signature_of
from denoised.decoding.method import Method
from denoised.decoding.parameters import refusal
from denoised.decoding.prompt import Prompt
from denoised.decoding.task import (
    DecideTask,
    GenerateTask,
    Healing,
    ScoreTask,
    Task,
    Traits,
    reply_task,
)
from denoised.engine.decoders import ThinkingBudget
from denoised.grammar.bad_words import Endings, endings_of
from denoised.grammar.constraints import Grammar
from denoised.host.footprint import HOST, Bytes
from denoised.serving.editor_files import with_files_that_fit
from denoised.serving.forms import FormWriter
from denoised.serving.model import Model
from denoised.serving.request import PromptSource
from denoised.serving.resolved import Generation, Resolved, ResolvedDecision, ResolvedPrompts
from denoised.serving.scoring import score_task, with_logits
from denoised.serving.workers import Workers
from denoised.settings import Settings
from denoised.steps.arrays import Ints
from denoised.telemetry.trace import Trace

_PIXEL_COPIES = 3  # the engine's, and one at each end of the pipe to it


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """One choice of a request, ready for the queue."""

    task: Task[Any]
    size: Size
    parser: ReplyParser  # it has read the prompt's end
    thinking: ThinkingBudget | None = None
    echo: str = ""
    echo_lacks_bos: bool = False  # the prompt starts with a token that its text does not spell

    @property
    def prompt_tokens(self) -> int:
        """The prompt's length as it was given, with the tokens that healing took back."""
        generate = reply_task(self.task)
        healing = generate and generate.healing
        return len(self.task.prompt) + (len(healing.tokens) if healing else 0)

    def for_choice(self, index: int) -> "Prepared":
        """Returns a copy with its own parser, and with the seed plus `index`."""
        task = replace(self.task, seed=self.task.seed + index)
        if isinstance(task, ScoreTask) and task.continuation:
            task = replace(task, continuation=replace(task.continuation, seed=task.seed))
        return replace(self, task=task, parser=self.parser.fork())


@dataclass(frozen=True, kw_only=True)
class _Tokenised:
    source: PromptSource
    prompt: Prompt
    echo: str  # the text that its replies start with
    healing: Healing | None


@dataclass(frozen=True, kw_only=True)
class _Compiled:
    """A generation, with the parts that take time to work out."""

    generation: Generation
    parsing: ParseOptions  # with the tools' signatures
    grammar: Grammar | None
    banned_endings: Endings
    suffix: Ints
    prediction: Ints


@dataclass(frozen=True, kw_only=True)
class Preparer:
    settings: Settings
    model: Model
    method: Method[Any]
    traits: Traits
    sizer: Sizer
    room: Callable[[], Bytes]  # the memory that a request could have if it ran alone
    workers: Workers

    async def prepare(self, request: Resolved, cache_owner: str, trace: Trace) -> list[Prepared]:
        """Returns each choice of the request, and writes the prompts' figures to the trace."""
        limit = request.context.prefill_limit
        common = {
            "parameters": request.parameters,
            "traits": self.traits,
            "seed": request.seed,
            "repeatable": request.is_seeded,
            "cache_owner": cache_owner if request.uses_cache else None,
            "request": trace.id,
            "prefill_limit": limit.rows if limit else None,
        }
        trace.seed = request.seed
        if isinstance(request, ResolvedDecision):
            return [await self._decision(request, common, trace)]
        return await self._prompts(request, common, trace)

    @property
    def _at_most(self) -> int:
        """Enough tokens to tell by how much a prompt is too long, without reading megabytes."""
        return 2 * max(self.sizer.longest, self.sizer.model_tokens)

    async def _decision(
        self, request: ResolvedDecision, common: dict[str, Any], trace: Trace
    ) -> Prepared:
        began = time.monotonic()
        shape = request.parameters.shape
        job = partial(FormWriter(self.model, shape, self._at_most).write, request.decision)
        shared, forms = await self.workers.run(job, "state", large=request.is_large)
        trace.tokenising_seconds = time.monotonic() - began
        copies = 1 if shape.has_prefill else len(forms)
        trace.prompt_tokens = copies * len(shared) + sum(len(form.rest) for form in forms)
        task = DecideTask(prompt=shared, forms=forms, **common)
        longest = len(shared) + max(form.length for form in forms) + self.method.facts.scoring_tail
        size = with_logits(self._size(request, shared, longest, limit=1), task)
        return Prepared(task=task, size=size, parser=self._plain_parser())

    async def _prompts(
        self, request: ResolvedPrompts, common: dict[str, Any], trace: Trace
    ) -> list[Prepared]:
        generation = request.generation
        grammar = None
        if generation and generation.constraints:
            grammar = await self.model.compiler.compile(generation.constraints)
        began = time.monotonic()
        param = "messages" if request.prompts.chat else "prompt"
        if generation and request.prompts.files:
            request = await with_files_that_fit(
                request,
                lambda text: len(self._plain_tokens(text)),
                self.workers,
                self.sizer,
                self.room(),
            )
        job = partial(self._tokenise, request)
        prompts, suffix = await self.workers.run(job, param, large=request.is_large)
        compiled = generation and await self._compile(request, generation, grammar, suffix)
        trace.tokenising_seconds = time.monotonic() - began
        trace.prompt_tokens = sum(len(tokenised.prompt) + len(suffix) for tokenised in prompts)
        choices = []
        for tokenised in prompts:
            if compiled:
                first = self._generating(request, tokenised, compiled, common)
            else:
                first = self._scoring(request, tokenised.prompt, common)
            first = replace(first, echo=tokenised.echo, echo_lacks_bos=self._lacks_bos(tokenised))
            choices += [first.for_choice(index) for index in range(request.prompts.choices)]
        return choices

    def _plain_tokens(self, text: str) -> Ints:
        return np.array(self.model.tokenizer.encode_plain(text, self._at_most), np.int32)

    def _tokenise(self, request: ResolvedPrompts) -> tuple[list[_Tokenised], Ints]:
        """Returns the prompts, and the suffix."""
        tokenizer = self.model.tokenizer
        sources = request.prompts.sources
        texts: list[Any] = [*sources, request.generation.suffix if request.generation else ""]
        if request.prompts.is_text:
            texts = tokenizer.markers.escape(texts)
        suffix = tokenizer.encode(texts.pop(), add_bos=False, at_most=self._at_most)
        prompts = []
        for source, text in zip(sources, texts, strict=True):
            images = request.prompts.images
            prompt = self.model.encode(
                text, self._at_most, images, add_bos=request.prompts.adds_bos
            )
            echo = ""
            if request.format.echo:
                is_plain = isinstance(source, str) and not prompt.spans
                echo = str(source) if is_plain else tokenizer.decode(prompt.tokens.tolist())
            healing = self.model.healer.healing(prompt) if _heals(request, source) else None
            prompts.append(_Tokenised(source=source, prompt=prompt, echo=echo, healing=healing))
        return prompts, np.array(suffix, np.int32)

    async def _compile(
        self,
        request: ResolvedPrompts,
        generation: Generation,
        grammar: Grammar | None,
        suffix: Ints,
    ) -> _Compiled:
        parsing = generation.parsing
        chat = request.prompts.chat
        if chat and chat.tools:
            job = partial(self._signatures, chat)
            tools = await self.workers.run(job, "tools", large=request.is_large)
            parsing = replace(parsing, tools=tools)
        endings: Endings = {}
        if generation.bad_words:
            words_job = partial(endings_of, generation.bad_words, self.model.tokenizer)
            endings = await self.workers.run(words_job, "bad_words")
        prediction = np.empty(0, np.int32)
        if generation.prediction:
            prediction_job = partial(self._plain_tokens, generation.prediction)
            prediction = await self.workers.run(
                prediction_job, "prediction", large=request.is_large
            )
        return _Compiled(
            generation=generation,
            parsing=parsing,
            grammar=grammar,
            banned_endings=endings,
            suffix=suffix,
            prediction=prediction,
        )

    def _signatures(self, chat: Chat) -> dict[str, Signature]:
        """Only calls in tags need the schemas, to tell the types of their values."""
        is_tagged = self.model.syntax.calls == TAGGED
        return {
            tool["name"]: signature_of(tool["parameters"]) if is_tagged else Signature()
            for tool in [*chat.tools, *chat.later_tools]
        }

    def _scoring(
        self, request: ResolvedPrompts, prompt: Prompt, common: dict[str, Any]
    ) -> Prepared:
        extra = request.parameters.extra_tokens(0, may_be_cut=False) + self._scoring_tail(request)
        size = self._size(request, prompt, len(prompt) + extra, limit=1)
        task = score_task(request, prompt, self.method, self.settings.max_scoring_steps, common)
        return Prepared(task=task, size=size, parser=self._plain_parser())

    def _generating(
        self,
        request: ResolvedPrompts,
        tokenised: _Tokenised,
        compiled: _Compiled,
        common: dict[str, Any],
    ) -> Prepared:
        generation = compiled.generation
        prompt = tokenised.prompt
        has_budget = generation.thinking_budget is not None
        may_be_cut = bool(compiled.grammar or compiled.banned_endings) or has_budget
        extra = request.parameters.extra_tokens(len(compiled.suffix), may_be_cut=may_be_cut)
        extra += self._scoring_tail(request)
        size = self._size(
            request, prompt, len(prompt) + extra, generation.max_tokens, len(compiled.prediction)
        )
        syntax = None if generation.raw else self.model.syntax
        healing = tokenised.healing
        repeated = healing.text if healing else b""
        parser = ReplyParser(
            self.model.tokenizer, syntax, compiled.parsing, prompt.tokens, repeated
        )
        is_chat = isinstance(tokenised.source, Chat)
        generate = GenerateTask(
            prompt=prompt.truncated(len(prompt) - len(healing.tokens)) if healing else prompt,
            healing=healing,
            prediction=compiled.prediction,
            time_limit=generation.parsing.lines.seconds,
            max_tokens=size.max_tokens,
            is_open_ended=size.is_open_ended,
            min_tokens=_min_tokens(generation, size.max_tokens),
            penalties=generation.penalties,
            top_logprobs=request.format.top_logprobs,
            suffix=compiled.suffix,
            grammar=self._starting_grammar(compiled, tokenised.source, parser),
            banned_endings=compiled.banned_endings,
            previews=request.format.diffusing,
            blank_tokens=self.model.blank_tokens if is_chat else None,
            **common,
        )
        task: Task[Any] = generate
        if request.format.scores_prompt:
            most_steps = self.settings.max_scoring_steps
            scoring = score_task(request, prompt, self.method, most_steps, common)
            task = replace(scoring, continuation=generate)
        return Prepared(task=task, size=size, parser=parser, thinking=_thinking_budget(compiled))

    def _starting_grammar(
        self, compiled: _Compiled, source: PromptSource, parser: ReplyParser
    ) -> str | None:
        """A reply may start inside a thought, or with one."""
        if not compiled.grammar:
            return None
        if parser.thinking:
            channel = self.model.syntax.thoughts.index(parser.thinking)
            return compiled.grammar.starting(inside_thought=channel)
        if compiled.generation.raw or parser.has_thought or not isinstance(source, Chat):
            return compiled.grammar.starting()
        return compiled.grammar.starting(may_think=self.model.renderer.may_think(source))

    def _size(
        self, request: Resolved, prompt: Prompt, tokens: int, limit: int | None, predicted: int = 0
    ) -> Size:
        """`tokens` counts the prompt, and whatever else comes before the reply."""
        pictures = {span.picture for span in prompt.spans}
        parameters = request.parameters
        pixels = _PIXEL_COPIES * sum(len(picture.pixels) for picture in pictures)
        given = Bytes({HOST: pixels}) + host_arrays(predicted * parameters.index_bytes)
        return self.sizer.size(tokens, limit, parameters, request.context, self.room(), given)

    def _scoring_tail(self, request: ResolvedPrompts) -> int:
        return self.method.facts.scoring_tail if request.format.scores_prompt else 0

    def _plain_parser(self) -> ReplyParser:
        return ReplyParser(self.model.tokenizer, None, ParseOptions())

    def _lacks_bos(self, tokenised: _Tokenised) -> bool:
        vocabulary = self.model.tokenizer.vocabulary
        is_spelled = tokenised.echo.startswith(vocabulary.spelling(vocabulary.bos))
        return int(tokenised.prompt.tokens[0]) == vocabulary.bos and not is_spelled


def _heals(request: ResolvedPrompts, source: PromptSource) -> bool:
    """Says whether the reply continues a text of the client's, with tokens of any kind."""
    generation = request.generation
    if not generation or request.format.scores_prompt or isinstance(source, list | tuple):
        return False
    # These speak of the tokens or the text right after the prompt, which healing would change.
    if generation.constraints or generation.bad_words or generation.penalties.bias:
        return False
    return not isinstance(source, Chat) or source.prefill is not None


def _thinking_budget(compiled: _Compiled) -> ThinkingBudget | None:
    generation = compiled.generation
    if generation.raw or generation.thinking_budget is None:
        return None
    return ThinkingBudget(
        tokens=generation.thinking_budget,
        message=generation.thinking_budget_message,
        parsing=compiled.parsing,
        answer_grammar=compiled.grammar.starting() if compiled.grammar else None,
    )


def _min_tokens(generation: Generation, limit: int) -> int:
    if generation.min_tokens > limit:
        reason = f"{generation.min_tokens} is above this request's output limit of {limit}"
        raise refusal("min_tokens", reason)
    return limit if generation.ignores_end else generation.min_tokens
