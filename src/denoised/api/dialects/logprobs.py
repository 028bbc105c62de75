"""Log-probabilities, in the forms that several dialects share."""

from collections.abc import Collection

from denoised.api.http.replies import Mapped
from denoised.api.schemas import Json
from denoised.serving.events import Logprob, Part, Scored

_OF_PROMPT = Scored(of_prompt=True)


def spelled(token: bytes) -> str:
    return token.decode(errors="backslashreplace")


def reply_logprobs(parts: list[Part]) -> list[Logprob]:
    return [logprob for part in parts if part.content != _OF_PROMPT for logprob in part.logprobs]


def prompt_logprobs(parts: list[Part], count: int) -> Mapped:
    """For each token of the prompt, itself and the likeliest tokens by id, as vLLM has them."""

    def entry(scored: Logprob) -> Json | None:
        if not scored.is_scored:
            return None
        own, *top = scored.pairs[: count + 1]
        ranked = [(scored.rank, own), *enumerate(top, 1)]
        by_id = {}
        for rank, (token, logprob) in ranked:
            text = spelled(scored.piece(token))
            by_id[str(token)] = {"logprob": logprob, "rank": rank, "decoded_token": text}
        return by_id

    prompt_parts = [part for part in parts if part.content == _OF_PROMPT]
    return Mapped(entry, [logprob for part in prompt_parts for logprob in part.logprobs])


def logprob_entries(logprobs: Collection[Logprob]) -> Mapped:
    """The form of OpenAI's chat completions and responses."""

    def entry(token: bytes, logprob: float) -> Json:
        return {"token": spelled(token), "logprob": logprob, "bytes": list(token)}

    def with_top(scored: Logprob) -> Json:
        top = [entry(token, logprob) for token, logprob in scored.top]
        return entry(scored.token, scored.logprob) | {"top_logprobs": top}

    return Mapped(with_top, logprobs)
