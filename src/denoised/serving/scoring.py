"""What a request for scores needs beyond a reply: checks, positions and memory."""

from dataclasses import replace

from denoised.admission.budget import host_arrays
from denoised.admission.sizing import Size
from denoised.decoding.method import Method
from denoised.decoding.sampling import HOST_COPIES
from denoised.decoding.task import Likelihood, Task
from denoised.errors import InvalidRequest, LimitExceeded
from denoised.serving.request import Request
from denoised.steps.sampling import HOST_CHUNK


def likelihood_of(request: Request, tokens: int, method: Method, most_steps: int) -> Likelihood:
    """Takes a request that scores its prompt, and that prompt's length."""
    param = "echo" if request.prompt_logprobs is None else "prompt_logprobs"
    if not method.has_likelihoods:
        raise InvalidRequest(
            f"{param}: this model was not trained to predict a token from those before it, so it "
            "has no logprobs for a prompt; to compare answers, ask a choice at /v1/systemone",
            param=param,
        )
    start = request.options["logprob_start_len"] or 0
    first = max(slice(start, None).indices(tokens)[0], 1)
    if not method.predicts_causally and (steps := tokens - first) > most_steps:
        raise LimitExceeded(
            f"{param}: this model needs a step for each token that it scores, and {steps} is above "
            f"the limit of {most_steps} (--max-scoring-steps); name the first token to score "
            "with logprob_start_len",
            param=param,
            numbers={"amount": steps, "limit": most_steps},
        )
    echoed = request.top_logprobs if request.echo else None
    return Likelihood(first, max(request.prompt_logprobs or 0, echoed or 0))


def with_logits(size: Size, task: Task) -> Size:
    """Adds the rows of logits that a decision reads on the host, and its forms in each process."""
    rows = min(max(len(form.lines) for form in task.forms), HOST_CHUNK) + HOST_COPIES
    arrays = 4 * rows * task.traits.vocabulary_size + 3 * sum(f.rest.nbytes for f in task.forms)
    return replace(size, cost=size.cost + host_arrays(arrays))
