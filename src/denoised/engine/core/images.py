"""Gives jobs the embeddings of their images. An image that the prompt cache holds needs none."""

from collections.abc import Hashable, Iterable

from cachetools import LRUCache

from denoised.decoding.prompt import MediaSpan
from denoised.engine.core.job import Job
from denoised.host.footprint import KEPT_IMAGES
from denoised.runtime.image_encoder import Encoding, ImageEncoder
from denoised.steps.arrays import Floats


class JobImages:
    """The last embeddings are kept, as the prompt cache lacks an image near a prompt's end."""

    def __init__(self, encoder: ImageEncoder | None) -> None:
        self._encoder = encoder
        self._kept = LRUCache[Hashable, Floats](KEPT_IMAGES)
        self._running: tuple[Hashable, Encoding] | None = None

    def missing(self, job: Job) -> MediaSpan | None:
        """Returns a span of the job's next segment that has yet to be encoded."""
        held = job.embeddings
        job.embeddings = {}
        missing = None
        for span in job.task.prompt.spans_in(job.segment):
            values = held.get(span.start, self._kept.get(_key(job, span)))
            if values is None:
                missing = missing or span
            else:
                job.embeddings[span.start] = values
        return missing

    def advance(self, job: Job, span: MediaSpan, seconds: float) -> None:
        """Works on this span, or on another that was begun first: there is room for only one."""
        assert self._encoder
        if not self._running:
            encoding = self._encoder.begin(span.picture, span.part, span.length)
            self._running = _key(job, span), encoding
        key, encoding = self._running
        self._running = None
        try:
            values = encoding.advance(seconds)
        except Exception:
            if key == _key(job, span):
                raise
            return  # its own job begins it again, and gets the error
        if values is None:
            self._running = key, encoding
        else:
            self._kept[key] = values

    def abandon_unless_for(self, jobs: Iterable[Job]) -> None:
        if not self._running:
            return
        key, encoding = self._running
        if not any(key == _key(job, span) for job in jobs for span in job.task.prompt.spans):
            encoding.abandon()
            self._running = None


def _key(job: Job, span: MediaSpan) -> Hashable:
    """Embeddings are shared only by those who share a prompt cache."""
    owner = job.request if job.task.cache_owner is None else job.task.cache_owner
    return owner, span.picture.digest, span.part
