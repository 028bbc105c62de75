"""What becomes of each request field of OpenAI, Anthropic, vLLM and llama-server.

A route honours the fields that its body declares. For any other field, this table decides. One
that is not in it is unknown, and ignored. A dialect adds its own verdicts in its body's `verdicts`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel

from denoised.errors import InvalidRequest
from denoised.host import system

_EMPTY: tuple[Any, ...] = (0, "", [])  # false equals 0


@dataclass(frozen=True, kw_only=True)
class Verdict:
    kind: Literal["honoured", "harmless", "refused"]
    reason: str
    neutral: tuple[Any, ...] = _EMPTY  # the values that ask for nothing, and so always pass
    is_logged: bool = False


def honoured(
    names: str, *neutral: Any, reason: str = "this route does not take it"
) -> dict[str, Verdict]:
    """Some routes honour these, and the others refuse them."""
    verdict = Verdict(kind="honoured", reason=reason, neutral=neutral or _EMPTY)
    return dict.fromkeys(names.split(), verdict)


def harmless(reason: str, names: str, *, is_logged: bool = False) -> dict[str, Verdict]:
    """A reply is as right without these. The log names those that a user may miss, once."""
    verdict = Verdict(kind="harmless", reason=reason, is_logged=is_logged)
    return dict.fromkeys(names.split(), verdict)


def refused(reason: str, names: str, *neutral: Any) -> dict[str, Verdict]:
    """No route honours these, so any value but a neutral one is a 400."""
    verdict = Verdict(kind="refused", reason=reason, neutral=neutral or _EMPTY)
    return dict.fromkeys(names.split(), verdict)


_NOT_STORED = "this server stores nothing; send the whole conversation each time"
_NO_SAMPLER = "this sampler is not here; use temperature, top_k, top_p, min_p or the penalties"
_TEXT_ONLY = "this server reads only text and images, and writes only text"
_IN_A_MESSAGE = "put images in a message, for a model that has a projector"
_NO_EXTENSION = "this server has no such extension"

# A name with a dot is that of a field inside another, or else has the dot in it.
FIELDS = {
    **honoured(
        "model instructions system state questions joint stream stop stop_sequences "
        "stop_token_ids include_stop_str_in_output min_tokens ignore_eos logit_bias bad_words "
        "allowed_token_ids presence_penalty frequency_penalty min_p cache_salt tools echo "
        "logprobs top_logprobs prompt_logprobs continue_final_message reasoning_budget_message "
        "grammar json_schema structured_outputs guided_json guided_regex guided_choice "
        "guided_grammar input_prefix input_suffix input_extra response_fields add_special_tokens "
        "reasoning.effort text.format output_config.format structured_outputs.json "
        "structured_outputs.regex structured_outputs.choice structured_outputs.grammar "
        "structured_outputs.json_object stream_options.include_usage"
    ),
    **honoured("max_tokens max_completion_tokens n_predict seed top_k repeat_last_n", 0, -1),
    **honoured("thinking_budget_tokens thinking_token_budget reasoning_budget_tokens", -1),
    **honoured("n n_cmpl best_of top_p repetition_penalty repeat_penalty", 1),
    **honoured("n_indent t_max_predict_ms", 0, -1),
    **honoured("temperature", 0, 1),
    **honoured("add_generation_prompt include_reasoning skip_special_tokens", True),
    **honoured("cache_prompt parallel_tool_calls", True, False),
    **honoured("chat_template_kwargs", {}),
    **honoured("modalities", ["text"]),
    **honoured("reasoning_format", "auto"),
    **honoured("tool_choice", "none", "auto"),
    **honoured("truncation", "disabled", "auto"),
    **honoured("max_output_tokens include", reason="only /v1/responses takes it"),
    **honoured("suffix", reason="only the routes for completions fill in the middle"),
    **honoured("images", reason=_IN_A_MESSAGE),
    **honoured("n_probs", reason="use `top_logprobs`, where the route has it"),
    **honoured("return_tokens", reason="only llama-server's routes give token ids"),
    **honoured("diffusing", reason="only chat and completions stream the canvas"),
    # Every route demands its own input, so one of another route's can only be a spare copy.
    **harmless(
        "this route has its input in another field", "prompt messages input", is_logged=True
    ),
    **honoured(
        "reasoning_effort reasoning thinking",
        "",
        {},
        reason="chat takes `reasoning_effort`, Responses `reasoning`, and Messages `thinking`",
    ),
    **honoured(
        "response_format text output_config output_format",
        {},
        {"type": "text"},
        reason="chat takes `response_format`, Responses `text.format`, and Messages "
        "`output_config.format`",
    ),
    **harmless(
        "it names or bills the caller",
        "user safety_identifier metadata request_id session_id user_profile_id workspace_id "
        "billing_policy access_programs betas fallback_credit_token",
    ),
    **harmless(
        "it chooses among a provider's machines or models",
        "service_tier speed inference_geo storage_routing fallbacks id_slot backend_sampling "
        "guided_decoding_backend",
    ),
    **harmless(
        "the prompt cache needs no hints",
        "cache_control prompt_cache_key prompt_cache_options prompt_cache_retention n_cache_reuse",
    ),
    **harmless(
        "it can change only the speed",
        "prediction speculative speculative.n_max speculative.n_min speculative.p_min "
        "speculative.type speculative.ngram_size_n speculative.ngram_size_m "
        "speculative.ngram_min_hits",
    ),
    **harmless(
        "it shapes a stream, but not its text, and usage is always reported",
        "stream_options stream_options.include_obfuscation stream_interval sse_ping_interval",
    ),
    **harmless(
        "it tunes a feature that is off, or that this server refuses",
        "mirostat_tau mirostat_eta xtc_threshold dynatemp_exponent dry_base dry_allowed_length "
        "dry_penalty_last_n dry_sequence_breakers adaptive_decay length_penalty truncation_side "
        "n_keep n_discard max_tool_calls background_options image media_io_kwargs mm_payload "
        "mm_processor_kwargs return_mm_kwargs routed_experts_prompt_start",
    ),
    **harmless(
        "this is what the server does anyway",
        "spaces_between_special_tokens structured_outputs.disable_any_whitespace "
        "reasoning.summary reasoning.generate_summary",
    ),
    **harmless("this server stores nothing", "store", is_logged=True),
    **harmless(
        "these models have no such setting",
        "verbosity text.verbosity output_config.effort output_config.task_budget reasoning.context",
        is_logged=True,
    ),
    **harmless(
        "a prompt is never shortened, and one that is too long is refused",
        "context_management",
        is_logged=True,
    ),
    **harmless(
        "this route has only the usage, which comes at the end of a reply",
        "timings_per_token return_progress verbose diagnostics "
        "stream_options.continuous_usage_stats",
        is_logged=True,
    ),
    **harmless(
        "only request_timeout bounds the time of a whole request",
        "t_max_prompt_ms server_timeout_minutes",
        is_logged=True,
    ),
    **harmless("the samplers have one order", "samplers", is_logged=True),
    **refused(
        _NO_SAMPLER,
        "mirostat xtc_probability dry_multiplier dynatemp_range use_beam_search "
        "repetition_detection",
    ),
    **refused(_NO_SAMPLER, "typical_p tfs_z", 1),
    **refused(_NO_SAMPLER, "min_keep", 0, 1),
    **refused(_NO_SAMPLER, "top_n_sigma", 0, -1),
    **refused(_NO_SAMPLER, "adaptive_target", -1),
    **refused("use `tools` and `tool_choice`", "functions function_call", [], "", "none", "auto"),
    **refused(_TEXT_ONLY, "audio videos files prompt_embeds"),
    **refused(_IN_A_MESSAGE, "image_data"),
    **refused(_TEXT_ONLY, "assets", {}, []),
    **refused(_NOT_STORED, "previous_response_id conversation background thread prompt.id"),
    **refused(_NOT_STORED, "resumption", {"type": "disabled"}),
    **refused("this server cannot search", "web_search_options"),
    **refused("this server runs no tools; the client has to", "mcp_servers"),
    **refused("this server runs no code", "container"),
    **refused("this server does not summarise; the client has to", "compaction"),
    **refused("this server has no model that moderates", "moderation"),
    **refused("this server makes no watermarks", "watermarking"),
    **refused("merge the adapter into the GGUF file", "lora"),
    **refused("requests are served in the order of their arrival", "priority"),
    **refused("a prompt is never cut; shorten it yourself", "truncate_prompt_tokens"),
    **refused("a template is never taken from a request", "chat_template"),
    **refused("put the text in a message", "documents system_prompt previous_input_messages"),
    **refused("use `logprobs`", "post_sampling_probs logprob_token_ids"),
    **refused(
        "only /completion gives token ids, with `return_tokens`",
        "return_token_ids return_tokens_as_token_ids return_token_offsets",
    ),
    **refused("use /apply-template", "return_prompt_text enable_response_messages"),
    **refused("`skip_special_tokens` keeps them all in a completion", "preserved_tokens"),
    **refused(
        "a constraint binds the whole answer",
        "grammar_lazy grammar_triggers structural_tag structured_outputs.structural_tag",
    ),
    **refused(
        "JSON is written in one layout",
        "guided_whitespace_pattern structured_outputs.whitespace_pattern",
    ),
    **refused(
        "set `additionalProperties` in the schema",
        "structured_outputs.disable_additional_properties",
    ),
    **refused(
        "only `thinking_budget_tokens` ends a thought, at the model's own marker",
        "reasoning_control reasoning_budget_start_tag reasoning_budget_end_tag "
        "reasoning_budget_end_tags",
    ),
    **refused("these models have one way to think", "reasoning.mode", "standard"),
    **refused("this server has one way to read a decision", "read_kwargs", {}, []),
    **refused(
        _NO_EXTENSION,
        "vllm_xargs kv_transfer_params ec_transfer_params return_weight_versions "
        "reasoning.experimental",
        {},
        False,
    ),
}


def check_fields(
    data: dict[str, Any],
    body_type: type[BaseModel],
    verdicts: Mapping[str, Verdict],
    *,
    generates: bool = True,
) -> None:
    """Refuses a field that asks for something which this body cannot give.

    A route that generates nothing takes the body of one that does, and needs only a part of it.
    """
    declared = declared_names(body_type)
    for name, verdict in verdicts.items():
        value = _value(data, name)
        if value is None or name in declared or value in verdict.neutral:
            continue
        is_for_other_routes = verdict.kind == "honoured" and generates and "." not in name
        if verdict.kind == "refused" or is_for_other_routes:
            raise InvalidRequest(f"{name}: {verdict.reason}", param=name)
        if verdict.is_logged:
            system.warn_once(f"a request's {name} is ignored, as {verdict.reason}")


def _value(data: dict[str, Any], name: str) -> Any:
    outer, dot, inner = name.partition(".")
    if dot and isinstance(data.get(outer), dict):
        return data[outer].get(inner)
    return data.get(name)


@cache
def declared_names(body_type: type[BaseModel]) -> frozenset[str]:
    names: set[str] = set()
    for name, field in body_type.model_fields.items():
        aliases = field.validation_alias
        if isinstance(aliases, AliasChoices):
            names.update(map(str, aliases.choices))
        else:
            names.add(name)
    return frozenset(names)
