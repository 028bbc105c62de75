"""Puts an editor's other files before its prefix: the newest, as many as leave room for a reply."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

from denoised.admission.sizing import Sizer
from denoised.host.footprint import Bytes
from denoised.serving.resolved import ResolvedPrompts
from denoised.serving.workers import Workers

_REPLY_ROOM = 256  # the most tokens of a reply that the files make way for


async def with_files_that_fit(
    request: ResolvedPrompts,
    count_tokens: Callable[[str], int],
    workers: Workers,
    sizer: Sizer,
    room: Bytes,
) -> ResolvedPrompts:
    assert request.generation
    files = request.prompts.files
    source = str(request.prompts.sources[0])
    texts = [request.generation.suffix, source, *reversed(files)]
    job = partial(_lengths, texts, count_tokens, sizer.longest)
    suffix, *lengths = await workers.run(job, "input_extra", large=request.is_large)
    others = request.parameters.extra_tokens(suffix, may_be_cut=False)
    reply = min(request.generation.max_tokens or _REPLY_ROOM, _REPLY_ROOM)

    def is_too_long(tokens: int) -> bool:
        return not sizer.fits(tokens + others, reply, request.parameters, request.context, room)

    kept = bisect_left(list(accumulate(lengths))[1:], True, key=is_too_long)
    text = "".join([*files[len(files) - kept :], source])
    return replace(request, prompts=replace(request.prompts, sources=[text], files=()))


def _lengths(texts: Sequence[str], count_tokens: Callable[[str], int], longest: int) -> list[int]:
    """Counts the suffix, and then each text until they are too many for any context."""
    suffix, *others = texts
    lengths = [count_tokens(suffix)]
    total = 0
    for text in others:
        lengths.append(count_tokens(text) + 1)  # it can take a token more where it joins the next
        total += lengths[-1]
        if total > longest:
            break
    return lengths
