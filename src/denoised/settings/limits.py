"""Bounds on what a client may send. Each is far above real use."""

from typing import Annotated

from pydantic import Field

from denoised.settings.option import Options

Positive = Annotated[int, Field(ge=1)]


class LimitOptions(Options):
    """Limits of a request"""

    max_body_mb: Positive = 32
    """The size of a body."""
    max_intake_mb: Positive = 256
    """The memory of all unanswered requests' bodies that are over 64 KiB. Past it: a 429."""
    max_unsent_mb: Positive = 128
    """The memory of all replies that are not yet sent. Past it, the largest one fails."""
    prompt_timeout: Annotated[float, Field(gt=0, le=86400)] = 300
    """Seconds of processor time to render and tokenise a request."""
    max_json_depth: Annotated[int, Field(ge=4, le=128)] = 64
    """How deeply a body may nest."""
    max_json_values: Positive = 1_000_000
    """The values in a body, token ids included."""
    max_messages: Positive = 4096
    """Messages, or input items."""
    max_tools: Positive = 512
    """Tools."""
    max_schema_kb: Positive = 512
    """The schemas, pattern or grammar that one request has enforced."""
    schema_timeout: Annotated[float, Field(gt=0, le=3600)] = 5
    """Seconds to compile them."""
    max_stops: Positive = 64
    """Stop texts, each of up to 1,024 characters."""
    max_prompts: Positive = 128
    """Prompts in a list."""
    max_choices: Positive = 128
    """`n` times the number of prompts."""
    max_questions: Positive = 64
    """Questions in a decision."""
    max_scoring_steps: Positive = 256
    """The tokens to score in one prompt, on a model that needs a step for each."""
