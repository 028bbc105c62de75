"""What a request's options come to: its seed, its biases, and those that the model cannot use."""

import secrets
from collections.abc import Mapping
from typing import Any

from denoised.decoding.method import Method
from denoised.decoding.task import Penalties, Traits
from denoised.errors import InvalidRequest
from denoised.serving.request import Request
from denoised.steps.sampling import NEVER

# The options that no method holds, so that the server's flags have to be applied to each request.
SHARED_OPTIONS = (
    "seed",
    "cache_prompt",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "repeat_last_n",
    "min_tokens",
    "ignore_eos",
    "logprob_start_len",
)
# The values at which an option asks for nothing, besides 0 and false.
_NEUTRAL = {"top_p": 1, "top_k": -1}
# More than any two logits differ by, and little enough to leave the logits their precision.
_ALLOWED_BIAS = 1000.0


def unused_options(options: Mapping[str, Any], method: Method) -> list[str]:
    used = {*SHARED_OPTIONS, "preset"} | method.options_in_use
    return [
        name
        for name, value in options.items()
        if name not in used and value and value != _NEUTRAL.get(name)
    ]


def seed_of(options: Mapping[str, Any]) -> int:
    """Greedy decoding must repeat, even on a model that starts from noise."""
    if options["seed"] not in (None, -1):
        return int(options["seed"]) % (1 << 64)
    is_greedy = options.get("temperature") == 0 or options.get("top_k") == 1
    return 0 if is_greedy else secrets.randbits(32)


def penalties_of(request: Request, traits: Traits) -> Penalties:
    options, bias = request.options, dict(request.logit_bias)
    if request.allowed_tokens:
        allowed = {token for token in request.allowed_tokens if bias.get(token) != NEVER}
        allowed.discard(traits.mask_token)
        must_go_on = options["min_tokens"] or options["ignore_eos"]
        if not allowed or (must_go_on and allowed <= traits.end_tokens):
            param = "allowed_token_ids"
            raise InvalidRequest(f"{param}: none of them can be written", param=param)
        bias = {token: bias.get(token, 0.0) + _ALLOWED_BIAS for token in allowed}
    return Penalties(
        presence=options["presence_penalty"] or 0,
        frequency=options["frequency_penalty"] or 0,
        repetition=options["repetition_penalty"] or 1,
        bias=bias,
        last_n=-1 if options["repeat_last_n"] is None else options["repeat_last_n"],
    )
