"""What a request for scores needs beyond a reply: checks, positions and memory."""

from dataclasses import replace
from typing import Any

from denoised.admission.budget import host_arrays
from denoised.admission.sizing import Size
from denoised.decoding.method import Method
from denoised.decoding.parameters import refusal
from denoised.decoding.prompt import Prompt
from denoised.decoding.sampling import HOST_COPIES
from denoised.decoding.task import DecideTask, ScoreTask
from denoised.errors import LimitExceeded
from denoised.serving.resolved import ResolvedPrompts
from denoised.steps.sampling import HOST_CHUNK

_FORM_COPIES = 3  # one in each process, and one in the pipe between them


def score_task(
    request: ResolvedPrompts,
    prompt: Prompt,
    method: Method[Any],
    most_steps: int,
    common: dict[str, Any],
) -> ScoreTask[Any]:
    """Returns the task that scores a prompt. If no scores are wanted, it only fills the cache."""
    wanted = request.format
    if not wanted.scores_prompt:
        return ScoreTask(prompt=prompt, first=len(prompt), **common)
    param = "echo" if wanted.prompt_logprobs is None else "prompt_logprobs"
    if prompt.spans:
        raise refusal(param, "a prompt with images has no logprobs")
    if not method.has_likelihoods:
        raise refusal(
            param,
            "this model was not trained to predict a token from those before it, so it "
            "has no logprobs for a prompt; to compare answers, ask a choice at /v1/systemone",
        )
    start, _, _ = slice(request.scores_from, None).indices(len(prompt))
    first = max(start, 1)
    steps = len(prompt) - first
    if not request.parameters.shape.is_causal and steps > most_steps:
        raise LimitExceeded(
            f"{param}: this model needs a step for each token that it scores, and {steps} is above "
            f"the limit of {most_steps} (--max-scoring-steps); name the first token to score "
            "with logprob_start_len",
            param=param,
            numbers={"amount": steps, "limit": most_steps},
        )
    echoed = wanted.top_logprobs if wanted.echo else None
    alternatives = max(wanted.prompt_logprobs or 0, echoed or 0)
    return ScoreTask(prompt=prompt, first=first, alternatives=alternatives, **common)


def with_logits(size: Size, task: DecideTask[Any]) -> Size:
    """Adds the rows of logits that a decision reads on the host, and the copies of its forms."""
    most_lines = max(len(form.lines) for form in task.forms)
    rows = min(most_lines, HOST_CHUNK) + HOST_COPIES
    logits = 4 * rows * task.traits.vocabulary_size
    forms = _FORM_COPIES * sum(form.rest.nbytes for form in task.forms)
    return replace(size, arrays=size.arrays + host_arrays(logits + forms))
