"""From a request to the work that it asks for: the one place for defaults, tokens and sizes."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from denoised.admission.sizing import Size, Sizer
from denoised.chat.parser import ReplyParser
from denoised.chat.prompts import Chat
from denoised.chat.schemas import text_parameters
from denoised.chat.syntax import TAGGED
from denoised.decoding.method import Method
from denoised.decoding.task import Penalties, Task, Traits
from denoised.engine.decoders import ThinkingBudget
from denoised.errors import InvalidRequest
from denoised.footprint import Bytes
from denoised.grammar.constraints import Grammar
from denoised.serving.model import Model
from denoised.serving.request import Prompt, Request
from denoised.serving.workers import Workers
from denoised.settings import Settings
from denoised.settings.server import CHUNK_CHARS
from denoised.steps import Ints
from denoised.telemetry.trace import Trace

# The options that no method holds, so that the server's flags have to be applied here.
_SHARED_OPTIONS = (
    "seed",
    "cache_prompt",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)


@dataclass(frozen=True)
class Prepared:
    """One choice of a request, ready for the queue."""

    task: Task
    size: Size
    thinking: ThinkingBudget | None
    parser: ReplyParser  # it has read the prompt's end
    echo: str = ""


@dataclass(frozen=True)
class Preparer:
    settings: Settings
    model: Model
    method: Method  # the family's, with the server's flags applied
    traits: Traits
    sizer: Sizer
    room: Callable[[], Bytes]  # the memory that a request could have if it ran alone
    workers: Workers

    def with_defaults(self, request: Request) -> Request:
        if isinstance(chat := request.prompts[0], Chat):
            request = self._for_chat(request, chat)
        flags, asked, parsing = self.settings, request.allocation, request.parsing
        budgets = request.thinking_budget, flags.reasoning_budget
        if not parsing.verbatim and flags.reasoning_format in ("none", "deepseek-legacy"):
            inline = flags.reasoning_format == "none"
            parsing = replace(parsing, thoughts="inline" if inline else "both")
        return replace(
            request,
            options={name: getattr(flags, name) for name in _SHARED_OPTIONS} | {**request.options},
            thinking_budget=min((each for each in budgets if each >= 0), default=-1),
            max_tokens=request.max_tokens or max(flags.max_tokens or 0, 0),
            chunk_chars=request.chunk_chars or max(flags.stream_chunk_chars, 0) or CHUNK_CHARS,
            parsing=parsing,
            timeout=min(filter(None, (request.timeout, flags.request_timeout)), default=0),
            allocation=replace(
                asked,
                n_ctx=asked.n_ctx if asked.context else flags.n_ctx,
                processing_tokens=asked.processing_tokens or flags.processing_tokens,
                n_batch=asked.n_batch or flags.n_batch,
                n_ubatch=asked.n_ubatch or flags.n_ubatch,
                headroom=max(flags.ctx_headroom_tokens, 0)
                if asked.headroom < 0
                else asked.headroom,
            ),
        )

    def _for_chat(self, request: Request, chat: Chat) -> Request:
        renderer, parsing = self.model.renderer, request.parsing
        chat = self.model.with_defaults(chat)
        parsing = replace(parsing, in_thought=renderer.continues_thought(chat))
        answer = request.constraints and request.constraints.answer
        if answer and chat.prefill and chat.prefill["content"] and not parsing.in_thought:
            message = f"{answer.param}: it binds a whole answer, so none can be continued under it"
            raise InvalidRequest(message, param=answer.param)
        if chat.must_call and not renderer.has_tools:
            parsing = replace(parsing, calls="bare", verbatim=True)
        return replace(request, prompts=[chat], parsing=parsing)

    async def prepare(self, request: Request, cache_owner: str, trace: Trace) -> list[Prepared]:
        """Takes a request that has its defaults. It only writes to the trace."""
        model, options = self.model, request.options
        method = self.method.with_options(options)
        method.validate(self.traits.step_rows)
        repeatable = options["seed"] not in (None, -1)
        seed = options["seed"] % (1 << 64) if repeatable else secrets.randbits(32)
        grammar = await model.compiler.compile(request.constraints) if request.constraints else None
        began = time.monotonic()
        param = "messages" if isinstance(request.prompts[0], Chat) else "prompt"
        job = partial(self._tokenise, request)
        prompts, suffix, echoes = await self.workers.run(job, param, large=request.large)
        if isinstance(chat := request.prompts[0], Chat) and model.syntax.calls == TAGGED:
            look_up = partial(text_parameters, chat.tools)
            texts = await self.workers.run(look_up, "tools", large=request.large)
            request = replace(request, parsing=replace(request.parsing, text_parameters=texts))
        trace.tokenising_seconds = time.monotonic() - began
        trace.facts, trace.seed = method.audit_facts(), seed
        trace.prompt_tokens = sum(len(tokens) + len(suffix) for tokens in prompts)
        model.known(list(request.logit_bias), "logit_bias")
        penalties = Penalties(
            options["presence_penalty"] or 0,
            options["frequency_penalty"] or 0,
            options["repetition_penalty"] or 1,
            request.logit_bias,
        )
        may_be_cut = bool(grammar) or request.thinking_budget >= 0
        extra, room = method.extra_tokens(len(suffix), may_be_cut=may_be_cut), self.room()
        caches = (
            method.prefix_unit and self.settings.cache_ram and options["cache_prompt"] is not False
        )
        choices = []
        for prompt, tokens, echo in zip(request.prompts, prompts, echoes, strict=True):
            limit, allocation = request.max_tokens, request.allocation
            size = self.sizer.size(len(tokens) + extra, limit, method, allocation, room)
            task = Task(
                tokens,
                size.max_tokens,
                seed,
                method,
                self.traits,
                penalties,
                request.top_logprobs,
                repeatable=repeatable,
                cache_owner=cache_owner if caches else None,
                suffix=suffix,
                drafts=request.diffusing,
                blank_tokens=model.blank_tokens if isinstance(prompt, Chat) else None,
            )
            first = replace(self._choice(request, prompt, task, size, grammar), echo=echo)
            choices += [
                replace(first, task=replace(first.task, seed=seed + i), parser=first.parser.fork())
                for i in range(request.choices)
            ]
        return choices

    def _tokenise(self, request: Request) -> tuple[list[Ints], Ints, list[str]]:
        """Returns the prompts, the suffix, and the text that each prompt's replies start with."""
        model, tokenizer = self.model, self.model.tokenizer
        # Enough to tell by how much a prompt is too long, without reading megabytes of it.
        at_most = 2 * max(self.sizer.longest, self.sizer.model_tokens)
        texts: list[Any] = [*request.prompts, request.suffix]
        *given, after = tokenizer.markers.escape(texts) if request.is_text else texts
        prompts = [model.encode(prompt, at_most) for prompt in given]
        suffix = tokenizer.encode(after, add_bos=False, at_most=at_most)
        echoes = [
            "" if not request.echo else given if isinstance(given, str) else tokenizer.decode(ids)
            for given, ids in zip(request.prompts, prompts, strict=True)
        ]
        return prompts, np.array(suffix, np.int32), echoes

    def _choice(
        self, request: Request, prompt: Prompt, task: Task, size: Size, grammar: Grammar | None
    ) -> Prepared:
        """Adds what depends on whether the prompt ends inside a thought."""
        model, flags, thinking = self.model, self.settings, None
        syntax = None if flags.raw else model.syntax
        parser = ReplyParser(model.tokenizer, syntax, request.parsing, task.prompt)
        if grammar and parser.thinking:
            inside = model.syntax.thoughts.index(parser.thinking)
            task = replace(task, grammar=grammar.starting(inside_thought=inside))
        elif grammar:
            may_think = (
                not flags.raw and isinstance(prompt, Chat) and model.renderer.may_think(prompt)
            )
            start = grammar.starting(may_think=may_think and not parser.has_thought)
            task = replace(task, grammar=start)
        if syntax and request.thinking_budget >= 0:
            budget = request.thinking_budget, flags.reasoning_budget_message
            answer = grammar.starting() if grammar else None
            thinking = ThinkingBudget(*budget, request.parsing, answer)
        return Prepared(task, size, thinking, parser)
