"""The facts about one request, gathered along its way. None of them is the user's text."""

import time
from dataclasses import dataclass, field

from denoised.admission.gate import Ticket
from denoised.engine.messages import Effort
from denoised.serving.sizing import Size


@dataclass
class ChoiceTrace:
    prompt_tokens: int
    size: Size
    ticket: Ticket
    effort: Effort = field(default_factory=Effort)
    output_tokens: int = 0
    finish_reason: str | None = None


@dataclass
class Trace:
    id: int
    endpoint: str
    x_request_id: str
    arrived_at: float = field(default_factory=time.monotonic)
    admitted_at: float | None = None
    choices: list[ChoiceTrace] = field(default_factory=list)
    closed: bool = False
