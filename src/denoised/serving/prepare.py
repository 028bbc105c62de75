"""From a request to the work that it asks for: the one place for defaults, tokens and sizes."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from denoised.admission.sizing import Size, Sizer
from denoised.chat.decisions import Decision
from denoised.chat.parser import ReplyParser
from denoised.chat.prompts import Chat
from denoised.chat.syntax import TAGGED
from denoised.chat.tagged import Signature, signature_of
from denoised.decoding.method import Method
from denoised.decoding.task import Likelihood, Task, Traits
from denoised.engine.decoders import ThinkingBudget
from denoised.errors import InvalidRequest
from denoised.grammar.bad_words import Endings, endings_of
from denoised.grammar.constraints import Grammar
from denoised.host import system
from denoised.host.footprint import Bytes
from denoised.serving.forms import FormWriter
from denoised.serving.model import Model
from denoised.serving.options import SHARED_OPTIONS, penalties_of, seed_of, unused_options
from denoised.serving.request import Prompt, Request
from denoised.serving.scoring import likelihood_of, with_logits
from denoised.serving.workers import Workers
from denoised.settings import Settings
from denoised.settings.server import CHUNK_CHARS
from denoised.steps.arrays import Ints
from denoised.telemetry.trace import Trace

# Every OpenAI client sends these, whether or not its user has chosen them.
_ALWAYS_SENT = ("temperature", "top_p")
_THOUGHTS: dict[str, Any] = {"none": "inline", "deepseek-legacy": "both"}  # by reasoning format


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """One choice of a request, ready for the queue."""

    task: Task
    size: Size
    thinking: ThinkingBudget | None
    parser: ReplyParser  # it has read the prompt's end
    echo: str = ""
    echo_lacks_bos: bool = False  # the prompt starts with a token that its text does not spell


@dataclass(frozen=True, kw_only=True)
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
        if request.hides_thoughts:
            parsing = replace(parsing, thoughts="hidden")
        elif not parsing.verbatim:
            reasoning_format = request.reasoning_format or flags.reasoning_format
            parsing = replace(parsing, thoughts=_THOUGHTS.get(reasoning_format, "apart"))
        self._warn_of_unused(request)
        options = {name: getattr(flags, name) for name in SHARED_OPTIONS} | {**request.options}
        if request.constraints or request.suffix:  # these end a reply themselves
            options |= {"min_tokens": 0, "ignore_eos": False}
        return replace(
            request,
            options=options,
            preset=None if request.decision else self._preset(request),
            raw=request.raw or flags.raw,
            thinking_budget=min((each for each in budgets if each >= 0), default=-1),
            max_tokens=request.max_tokens or max(flags.max_tokens or 0, 0),
            chunk_chars=request.chunk_chars or max(flags.stream_chunk_chars, 0) or CHUNK_CHARS,
            parsing=replace(parsing, min_tokens=options["min_tokens"] or 0),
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

    def unused_flags(self) -> list[str]:
        """Names the options of the server that its model has no use for."""
        unused = unused_options(self.settings.decoding_options(), self.method)
        return unused + self._unused_batch_sizes(self.settings.n_batch, self.settings.n_ubatch)

    def _warn_of_unused(self, request: Request) -> None:
        unused = unused_options(request.options, self.method.with_options(request.options))
        unused += self._unused_batch_sizes(request.allocation.n_batch, request.allocation.n_ubatch)
        for name in unused:
            if name not in _ALWAYS_SENT:
                system.warn_once(f"a request's {name} has no effect on this model")

    def _unused_batch_sizes(self, n_batch: int, n_ubatch: int) -> list[str]:
        """A masked model has no prefill that they could cut into chunks."""
        if self.traits.step_rows or self.sizer.one_batch:
            return []
        return [name for name, size in (("n_batch", n_batch), ("n_ubatch", n_ubatch)) if size]

    def _preset(self, request: Request) -> str:
        """Names the preset, or says `custom` where other options have changed what it sets."""
        name: str = request.options.get("preset") or self.settings.preset or "balanced"
        method = self.method.with_options(request.options)
        return name if method.with_options({"preset": name}) == method else "custom"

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
        caches = method.prefix_unit and self.settings.cache_ram
        owner = cache_owner if caches and options["cache_prompt"] is not False else None
        if request.decision:
            return [await self._decision(request, request.decision, owner, trace)]
        repeatable = options["seed"] not in (None, -1)
        seed = seed_of(self.settings.decoding_options() | {**options})
        model.known(list(request.logit_bias), "logit_bias")
        model.known(list(request.allowed_tokens), "allowed_token_ids")
        model.known(list(request.parsing.stop_tokens), "stop_token_ids")
        penalties = penalties_of(request, self.traits)
        grammar = await model.compiler.compile(request.constraints) if request.constraints else None
        began = time.monotonic()
        param = "messages" if isinstance(request.prompts[0], Chat) else "prompt"
        job = partial(self._tokenise, request)
        prompts, suffix, echoes = await self.workers.run(job, param, large=request.large)
        if isinstance(chat := request.prompts[0], Chat) and chat.tools:
            job_of_tools = partial(self._signatures, chat)
            tools = await self.workers.run(job_of_tools, "tools", large=request.large)
            request = replace(request, parsing=replace(request.parsing, tools=tools))
        endings: Endings = {}
        if request.bad_words:
            job_of_words = partial(endings_of, request.bad_words, model.tokenizer)
            endings = await self.workers.run(job_of_words, "bad_words")
        trace.tokenising_seconds = time.monotonic() - began
        trace.facts, trace.seed = method.audit_facts(), seed
        trace.prompt_tokens = sum(len(tokens) + len(suffix) for tokens in prompts)
        may_be_cut = bool(grammar or endings) or request.thinking_budget >= 0
        extra, room = method.extra_tokens(len(suffix), may_be_cut=may_be_cut), self.room()
        extra += method.prediction_tail * request.scores_prompt
        choices = []
        for prompt, tokens, echo in zip(request.prompts, prompts, echoes, strict=True):
            limit, allocation = 1 if request.prompt_only else request.max_tokens, request.allocation
            size = self.sizer.size(len(tokens) + extra, limit, method, allocation, room)
            task = Task(
                prompt=tokens,
                max_tokens=0 if request.prompt_only else size.max_tokens,
                seed=seed,
                method=method,
                traits=self.traits,
                penalties=penalties,
                top_logprobs=request.top_logprobs,
                repeatable=repeatable,
                cache_owner=owner,
                suffix=suffix,
                banned_endings=endings,
                batch_limit=min(size.n_batch, size.n_ubatch),
                drafts=request.diffusing,
                blank_tokens=model.blank_tokens if isinstance(prompt, Chat) else None,
                min_tokens=_min_tokens(request, size.max_tokens),
                likelihood=self._likelihood(request, len(tokens), method),
            )
            first = self._choice(request, prompt, task, size, grammar)
            first = replace(first, echo=echo, echo_lacks_bos=self._lacks_bos(echo, tokens))
            choices += [
                replace(first, task=replace(first.task, seed=seed + i), parser=first.parser.fork())
                for i in range(request.choices)
            ]
        return choices

    def _signatures(self, chat: Chat) -> dict[str, Signature]:
        """Only calls in tags need the schemas, to tell the types of their values."""
        is_tagged = self.model.syntax.calls == TAGGED
        return {
            tool["name"]: signature_of(tool["parameters"]) if is_tagged else Signature()
            for tool in chat.tools
        }

    def _lacks_bos(self, echo: str, tokens: Ints) -> bool:
        vocabulary = self.model.tokenizer.vocabulary
        is_spelled = echo.startswith(vocabulary.spelling(vocabulary.bos))
        return int(tokens[0]) == vocabulary.bos and not is_spelled

    @property
    def _at_most(self) -> int:
        """Enough tokens to tell by how much a prompt is too long, without reading megabytes."""
        return 2 * max(self.sizer.longest, self.sizer.model_tokens)

    async def _decision(
        self, request: Request, decision: Decision, owner: str | None, trace: Trace
    ) -> Prepared:
        method, began = self.method, time.monotonic()
        job = partial(FormWriter(self.model, method, self._at_most).write, decision)
        common, forms = await self.workers.run(job, "state", large=request.large)
        trace.tokenising_seconds = time.monotonic() - began
        trace.facts, trace.seed = method.audit_facts(), max(request.options["seed"] or 0, 0)
        copies = 1 if method.prefix_unit else len(forms)
        trace.prompt_tokens = copies * len(common) + sum(len(form.rest) for form in forms)
        longest = len(common) + max(form.length for form in forms) + method.prediction_tail
        task = Task(
            prompt=common,
            max_tokens=0,
            seed=trace.seed,
            method=method,
            traits=self.traits,
            cache_owner=owner,
            forms=forms,
        )
        size = self.sizer.size(longest, 1, method, request.allocation, self.room())
        parser = ReplyParser(self.model.tokenizer, None, request.parsing)
        return Prepared(task=task, size=with_logits(size, task), thinking=None, parser=parser)

    def _likelihood(self, request: Request, tokens: int, method: Method) -> Likelihood | None:
        if request.scores_prompt:
            return likelihood_of(request, tokens, method, self.settings.max_scoring_steps)
        return Likelihood(tokens, 0) if request.prompt_only else None

    def _tokenise(self, request: Request) -> tuple[list[Ints], Ints, list[str]]:
        """Returns the prompts, the suffix, and the text that each prompt's replies start with."""
        model, tokenizer, at_most = self.model, self.model.tokenizer, self._at_most
        texts: list[Any] = [*request.prompts, request.suffix]
        *given, after = tokenizer.markers.escape(texts) if request.is_text else texts
        prompts = [model.encode(prompt, at_most, add_bos=request.adds_bos) for prompt in given]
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
        syntax = None if request.raw else model.syntax
        parser = ReplyParser(model.tokenizer, syntax, request.parsing, task.prompt)
        if grammar and parser.thinking:
            inside = model.syntax.thoughts.index(parser.thinking)
            task = replace(task, grammar=grammar.starting(inside_thought=inside))
        elif grammar:
            may_think = (
                not request.raw and isinstance(prompt, Chat) and model.renderer.may_think(prompt)
            )
            start = grammar.starting(may_think=may_think and not parser.has_thought)
            task = replace(task, grammar=start)
        if syntax and request.thinking_budget >= 0:
            message = request.thinking_budget_message
            thinking = ThinkingBudget(
                tokens=request.thinking_budget,
                message=flags.reasoning_budget_message if message is None else message,
                parsing=request.parsing,
                answer_grammar=grammar.starting() if grammar else None,
            )
        return Prepared(task=task, size=size, thinking=thinking, parser=parser)


def _min_tokens(request: Request, limit: int) -> int:
    least: int = request.options["min_tokens"] or 0
    if least > limit and not request.prompt_only:
        raise InvalidRequest(
            f"min_tokens: {least} is above this request's output limit of {limit}",
            param="min_tokens",
        )
    return limit if request.options["ignore_eos"] else least
