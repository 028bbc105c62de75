"""The one place where a request gets the server's defaults, and is checked against the model."""

import secrets
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from denoised.chat.parser import ParseOptions
from denoised.chat.prompts import Chat
from denoised.decoding.parameters import Parameters, refusal
from denoised.decoding.task import Penalties, Traits
from denoised.grammar.constraints import Constraints
from denoised.host import system
from denoised.predecessor.sizes import Sizes
from denoised.serving.model import Model
from denoised.serving.request import Decide, Generate, ReplyFormat, Request, Score
from denoised.serving.resolved import Generation, Resolved, ResolvedDecision, ResolvedPrompts
from denoised.settings import Settings
from denoised.settings.decoding import RANDOM_SEED, DecodingOptions
from denoised.settings.server import CHUNK_CHARS
from denoised.steps.sampling import NEVER
from denoised.telemetry.trace import Asked

Limit = TypeVar("Limit", int, float)

# Every OpenAI client sends these, whether or not its user has chosen them.
_ALWAYS_SENT = ("temperature", "top_p")
_THOUGHTS: dict[str, Any] = {"none": "inline", "deepseek-legacy": "both"}  # by reasoning format
# More than any two logits differ by, and little enough to leave the logits their precision.
_ALLOWED_BIAS = 1000.0


@dataclass(frozen=True, kw_only=True)
class Resolver:
    settings: Settings
    model: Model
    parameters: Parameters  # the family's, with the server's flags applied
    traits: Traits
    default_limit: int | None  # from the flags, or else the model's own
    uses_batch_sizes: bool  # a masked model on our graphs has no prefill for them to cut up

    def resolve(self, request: Request, *, is_large: bool = False) -> Resolved:
        if isinstance(request, Decide):
            return self._decision(request, is_large)
        return self._prompts(request, is_large)

    def unused_flags(self) -> list[str]:
        """Names the options of the server that its model has no use for."""
        return self._unused(self.settings, self.parameters, Sizes.of_flags(self.settings))

    def _decision(self, request: Decide, is_large: bool) -> ResolvedDecision:
        options = request.options.with_defaults(self.settings)
        asked = Asked(
            max_tokens=1,
            parameters=self.parameters,
            temperature=None,
            stream=False,
            size_fields=Sizes().record_fields(self.settings),
            choices=1,
            preset=None,
        )
        return ResolvedDecision(
            decision=request.decision,
            parameters=self.parameters,
            seed=max(options.seed or 0, 0),  # the same question always gets the same answer
            is_seeded=True,
            uses_cache=self._uses_cache(options),
            cache_salt=request.cache_salt,
            context=Sizes().context_request(self.settings),
            timeout=_least(request.timeout, self.settings.request_timeout or None),
            format=ReplyFormat(),
            chunk_chars=CHUNK_CHARS,
            is_large=is_large,
            asked=asked,
        )

    def _prompts(self, request: Generate | Score, is_large: bool) -> ResolvedPrompts:
        settings = self.settings
        if chat := request.prompts.chat:
            prompts = replace(request.prompts, sources=[self.model.with_defaults(chat)])
            request = replace(request, prompts=prompts)
            if chat.tools and not chat.must_call and not self.model.renderer.has_tools:
                request = _without_tools(request)
        parameters = self._parameters(request)
        options = request.options.with_defaults(settings)
        preset = _preset(options, parameters)
        generation = self._generation(request, options) if isinstance(request, Generate) else None
        asked = Asked(
            max_tokens=(generation.max_tokens or self.default_limit) if generation else 0,
            parameters=parameters,
            temperature=request.options.given_decoding_options().get("temperature"),
            stream=request.format.stream,
            size_fields=request.sizes.record_fields(settings),
            choices=request.prompts.choices,
            preset=preset,
        )
        return ResolvedPrompts(
            prompts=request.prompts,
            generation=generation,
            scores_from=options.logprob_start_len or 0,
            parameters=parameters,
            preset=preset,
            seed=_seed(options),
            is_seeded=options.seed not in (None, RANDOM_SEED),
            uses_cache=self._uses_cache(options),
            cache_salt=request.cache_salt,
            context=request.sizes.context_request(settings),
            timeout=_least(request.timeout, settings.request_timeout or None),
            format=request.format,
            chunk_chars=request.chunk_chars or max(settings.stream_chunk_chars, 0) or CHUNK_CHARS,
            is_large=is_large,
            asked=asked,
        )

    def _parameters(self, request: Generate | Score) -> Parameters:
        parameters = request.options.applied_to(self.parameters)
        request.options.check(parameters, self.traits.step_rows)
        for name in self._unused(request.options, parameters, request.sizes):
            if name not in _ALWAYS_SENT:
                system.warn_once(f"a request's {name} has no effect on this model")
        return parameters

    def _unused(self, options: DecodingOptions, parameters: Parameters, sizes: Sizes) -> list[str]:
        unused = options.unused_by(parameters)
        return unused if self.uses_batch_sizes else [*unused, *sizes.batch_fields]

    def _uses_cache(self, options: DecodingOptions) -> bool:
        has_cache = self.parameters.shape.has_prefill and self.settings.cache_ram != 0
        return has_cache and options.cache_prompt is not False

    def _generation(self, request: Generate, options: DecodingOptions) -> Generation:
        settings = self.settings
        if request.constraints or request.suffix:  # these end a reply themselves
            options = options.model_copy(update={"min_tokens": None, "ignore_eos": None})
        self.model.known(list(request.logit_bias), "logit_bias")
        request = replace(
            request, logit_bias={**self._bias_of_texts(request), **request.logit_bias}
        )
        self.model.known(list(request.allowed_tokens), "allowed_token_ids")
        self.model.known(list(request.parsing.stop_tokens), "stop_token_ids")
        min_tokens = options.min_tokens or 0
        budget_message = request.thinking.budget_message
        if budget_message is None:
            budget_message = settings.reasoning_budget_message
        return Generation(
            max_tokens=request.max_tokens or settings.output_limit,
            min_tokens=min_tokens,
            ignores_end=bool(options.ignore_eos),
            penalties=self._penalties(request, options),
            constraints=request.constraints,
            bad_words=request.bad_words,
            suffix=request.suffix,
            prediction=request.prediction,
            parsing=replace(self._parsing(request), min_tokens=min_tokens),
            raw=request.raw or settings.raw,
            thinking_budget=self._thinking_budget(request),
            thinking_budget_message=budget_message,
        )

    def _thinking_budget(self, request: Generate) -> int | None:
        of_server = self.settings.reasoning_budget
        budget = _least(request.thinking.budget, of_server if of_server >= 0 else None)
        if request.suffix and budget is not None:
            system.warn_once("a thinking budget has no effect on an infill")
            return None
        return budget

    def _parsing(self, request: Generate) -> ParseOptions:
        parsing = request.parsing
        if chat := request.prompts.chat:
            parsing = self._parsing_of_chat(request, chat)
        if request.thinking.is_hidden:
            return replace(parsing, thoughts="hidden")
        if parsing.verbatim:
            return parsing
        reasoning_format = request.thinking.format or self.settings.reasoning_format
        return replace(parsing, thoughts=_THOUGHTS.get(reasoning_format, "apart"))

    def _parsing_of_chat(self, request: Generate, chat: Chat) -> ParseOptions:
        renderer = self.model.renderer
        parsing = replace(request.parsing, in_thought=renderer.continues_thought(chat))
        answer = request.constraints and request.constraints.answer
        if answer and chat.prefill and chat.prefill["content"] and not parsing.in_thought:
            raise refusal(
                answer.param, "it binds a whole answer, so none can be continued under it"
            )
        if chat.must_call and not renderer.has_tools:
            return replace(parsing, calls="bare", verbatim=True)
        return parsing

    def _bias_of_texts(self, request: Generate) -> dict[int, float]:
        return {
            token: bias
            for text, bias in request.text_bias.items()
            for token in self.model.tokenizer.encode_plain(text)
        }

    def _penalties(self, request: Generate, options: DecodingOptions) -> Penalties:
        bias = dict(request.logit_bias)
        if request.allowed_tokens:
            allowed = {token for token in request.allowed_tokens if bias.get(token) != NEVER}
            allowed.discard(self.traits.mask_token)
            must_go_on = options.min_tokens or options.ignore_eos
            if not allowed or (must_go_on and allowed <= self.traits.end_tokens):
                raise refusal("allowed_token_ids", "none of them can be written")
            bias = {token: bias.get(token, 0.0) + _ALLOWED_BIAS for token in allowed}
        return Penalties(
            presence=options.presence_penalty or 0,
            frequency=options.frequency_penalty or 0,
            repetition=options.repetition_penalty or 1,
            bias=bias,
            last_n=None if options.repeat_last_n == -1 else options.repeat_last_n,
        )


def _without_tools(request: Generate | Score) -> Generate | Score:
    """Chat UIs offer their own tools at every turn, and an answer without a call is a right one."""
    system.warn_once(
        "a request's tools are left out, as this model's chat template has no way to call them; "
        "tool_choice can force a call"
    )
    if not isinstance(request, Generate):
        return request
    answer = request.constraints and request.constraints.answer
    constraints = Constraints(answer=answer, tools={}) if answer else None
    return replace(request, constraints=constraints, parsing=replace(request.parsing, calls="none"))


def _preset(options: DecodingOptions, parameters: Parameters) -> str:
    """Names the preset, or says `custom` where other options have changed what it sets."""
    preset = options.preset or "balanced"
    return preset if parameters.with_preset(preset) == parameters else "custom"


def _seed(options: DecodingOptions) -> int:
    if options.seed is not None and options.seed != RANDOM_SEED:
        return options.seed % (1 << 64)
    # Greedy decoding must repeat, even on a model that starts from noise.
    return 0 if options.asks_for_greedy else secrets.randbits(32)


def _least(own: Limit | None, servers: Limit | None) -> Limit | None:
    """Returns the tighter of two limits, where None is no limit."""
    return min((limit for limit in (own, servers) if limit is not None), default=None)
