"""llama-server's `timings` and `prompt_progress`, which its clients read in any dialect."""

from denoised.api.schemas import Json
from denoised.serving.events import Status, Usage


def timings(event: Status | Usage) -> Json:
    read = event.read_tokens if isinstance(event, Status) else event.prompt_tokens
    return {
        "cache_n": event.cached_tokens,
        **_timing("prompt", read - event.cached_tokens, event.prefill_seconds),
        **_timing("predicted", event.completion_tokens, event.denoising_seconds),
    }


def prompt_progress(status: Status) -> Json:
    return {
        "total": status.prompt_tokens,
        "cache": status.cached_tokens,
        "processed": status.read_tokens,
        "time_ms": round(1000 * status.prefill_seconds),
    }


def _timing(name: str, tokens: int, seconds: float) -> Json:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / max(tokens, 1),
        f"{name}_per_second": tokens / seconds if seconds else 0.0,
    }
