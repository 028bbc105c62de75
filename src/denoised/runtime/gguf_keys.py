"""The types that a GGUF's keys must have. llama.cpp aborts on some that are wrong."""

from fnmatch import fnmatchcase
from typing import Any

_TEXT = "a string"
_TEXTS = "an array of strings"
_SWITCH = "true or false"
_SWITCHES = "an array of booleans"
_WHOLE = "a whole number"
_WHOLES = "an array of whole numbers"
_NUMBER = "a number"
_NUMBERS = "an array of numbers"
_WHOLE_BY_LAYER = [_WHOLE, _WHOLES]
_NUMBER_BY_LAYER = [_NUMBER, _WHOLE, _NUMBERS, _WHOLES]

# The first pattern that matches a key gives its types. ARCH stands for the file's architecture.
_TYPES = {
    "general.architecture tokenizer.chat_template tokenizer.ggml.model tokenizer.ggml.pre": [_TEXT],
    "ARCH.rope.scaling.type": [_TEXT],
    "tokenizer.ggml.tokens tokenizer.ggml.merges": [_TEXTS],
    "tokenizer.ggml.token_type": [_WHOLES],
    "tokenizer.ggml.scores": [_NUMBERS, _WHOLES],
    "*.shift_logits *.seed_first_token diffusion.reads_option_lists": [_SWITCH, _WHOLE],
    "ARCH.attention.causal ARCH.expert_weights_norm": [_SWITCH, _WHOLE],
    "tokenizer.ggml.add_*": [_SWITCH],
    "ARCH.attention.sliding_window_pattern": [_SWITCHES, _WHOLES, _SWITCH, _WHOLE],
    "*_token_id split.count diffusion.usual_context diffusion.default_limit": [_WHOLE],
    "diffusion.canvas_length diffusion.eb_max_steps diffusion.eb_stability_threshold": [_WHOLE],
    "*.diffusion.block_length": [_WHOLE],
    "diffusion.eb_*": [_NUMBER, _WHOLE],
    "ARCH.*_count* ARCH.*_length* ARCH.attention.sliding_window": _WHOLE_BY_LAYER,
    "ARCH.*_layers ARCH.expert_gating_func ARCH.expert_capacity": _WHOLE_BY_LAYER,
    "ARCH.*_epsilon ARCH.*_scale ARCH.*_softcapping ARCH.rope.freq_base*": _NUMBER_BY_LAYER,
    "ARCH.rope.scale_linear ARCH.rope.scaling.*factor ARCH.rope.scaling.yarn_*": _NUMBER_BY_LAYER,
}
_NAMES = {str: (_TEXT, _TEXTS), bool: (_SWITCH, _SWITCHES), int: (_WHOLE, _WHOLES)}


def type_name(item: type, *, is_array: bool) -> str:
    single, array = _NAMES.get(item, (_NUMBER, _NUMBERS))
    return array if is_array else single


def wrong_type(metadata: dict[str, Any], types: dict[str, str]) -> str | None:
    """Describes the first key whose type is wrong, if any. `types` has each key's `type_name`."""
    prefix = f"{metadata.get('general.architecture')}."
    for key, found in types.items():
        if key == "diffusion.shift_logits" and metadata[key] in ("true", "false"):
            continue  # llama.cpp reads it as text
        name = f"ARCH.{key.removeprefix(prefix)}" if key.startswith(prefix) else key
        allowed = _allowed(name)
        if allowed and found not in allowed:
            return f"{key} is {found}, and must be {allowed[0]}"
    return None


def _allowed(name: str) -> list[str]:
    for patterns, types in _TYPES.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return types
    return []
