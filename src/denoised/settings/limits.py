"""Bounds on what a client may send. Each is far above real use."""

from typing import Annotated

from pydantic import Field

from denoised.settings.option import Options

Positive = Annotated[int, Field(ge=1)]


class LimitOptions(Options):
    """Limits of a request"""

    max_body_mb: Positive = 32
    """The largest request body."""
    max_intake_mb: Positive = 256
    """The most memory for the bodies of all unanswered requests together, counting only bodies over
    64 KiB. Beyond it, a request gets HTTP 429."""
    max_unsent_mb: Positive = 128
    """The most memory for all replies that are waiting to be sent to clients. Beyond it, the
    request with the largest one fails."""
    prompt_timeout: Annotated[float, Field(gt=0, le=86400)] = 300
    """The most CPU time, in seconds, for applying the chat template to a request and tokenising
    it."""
    max_json_depth: Annotated[int, Field(ge=4, le=128)] = 64
    """The deepest nesting allowed in a request's JSON body."""
    max_json_values: Positive = 1_000_000
    """The most JSON values in a request body. Each token id counts as one."""
    max_messages: Positive = 4096
    """The most chat messages, or Responses API input items, in a request."""
    max_images: Positive = 100
    """The most images in a request."""
    max_image_mb: Positive = 20
    """The largest image file."""
    max_image_pixels: Positive = 52_000_000
    """The most pixels of an image file. Decoding it takes up to 17 bytes for each."""
    max_tools: Positive = 512
    """The most tool definitions in a request."""
    max_schema_kb: Positive = 512
    """The largest total size of the JSON schemas, regular expression or grammar that constrain one
    request's output."""
    schema_timeout: Annotated[float, Field(gt=0, le=3600)] = 5
    """The most seconds for compiling a request's schemas, regular expression or grammar, and again
    for validating its answer."""
    max_stops: Positive = 64
    """The most stop strings in a request. Each may have up to 1,024 characters."""
    max_prompts: Positive = 128
    """The most prompts in a request that sends a list of them."""
    max_choices: Positive = 128
    """The most choices in a request, counted as `n` times the number of prompts."""
    max_questions: Positive = 64
    """The most questions in one request to the decisions API."""
    max_scoring_steps: Positive = 256
    """The most tokens of one prompt to compute log-probabilities for, on a model that needs a
    separate step for each token."""
