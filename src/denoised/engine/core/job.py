"""One task in the engine: its decoder, its history, and the segment that it wants run next."""

import time
from collections import deque
from dataclasses import replace

from denoised.decoding.decoder import Decoder, Setup, advance
from denoised.decoding.task import reply_task
from denoised.engine.core.cache_key import CacheKey
from denoised.engine.core.history import History
from denoised.engine.core.pool import Lease
from denoised.engine.decoders import Decoders
from denoised.engine.messages import Progress, Start
from denoised.steps.arrays import Floats, padded
from denoised.steps.segment import Output, Segment
from denoised.steps.stats import StepStats


class Job:
    _decoder: Decoder
    next_own: Segment  # the decoder's next segment

    def __init__(self, start: Start) -> None:
        self.number = start.job
        self.task = start.task
        self.grant = start.grant
        self.key = CacheKey.of(start.task)
        self.history = History(start.task)
        self.stats = StepStats()
        self.lease: Lease | None = None  # None while it is evicted
        self.has_begun = False  # it has its decoder
        self.is_ready = False  # its context has the K/V that its next segment needs
        self.has_waited = False  # for another job to prefill the start of its prompt
        self.layers_done = 0  # of a pass that is cut
        self.is_sound = False  # its last step had finite logits, so its context holds no NaN
        self.embeddings: dict[int, Floats] = {}  # of its next segment's spans, by their starts
        self._unread_tokens = 0
        self._thinking = start.thinking
        self._generation = reply_task(start.task)
        self._rebuilding: deque[Segment] = deque()

    @property
    def segment(self) -> Segment:
        return self._rebuilding[0] if self._rebuilding else self.next_own

    @property
    def is_rebuilding(self) -> bool:
        return bool(self._rebuilding)

    @property
    def must_grow(self) -> bool:
        return self.has_begun and self.next_own.kv_length > padded(self.grant.needed_tokens)

    @property
    def can_step(self) -> bool:
        return self.is_ready and not self.must_grow

    @property
    def has_written(self) -> bool:
        return self.has_begun and bool(self._decoder.reply.tokens)

    @property
    def request(self) -> int:
        """A number that the jobs of one request share."""
        return -self.number if self.task.request is None else self.task.request

    def begin(self, decoders: Decoders, setup: Setup) -> Progress:
        """Makes the decoder. If a grammar forces the whole reply, this already finishes it."""
        self._decoder = decoders.new(self.task, setup, self._thinking)
        self._steps = self._decoder.steps()
        progress = self._progress(next(self._steps, None))
        self.has_begun = self.is_ready = progress.finish is None
        return replace(progress, cached_tokens=setup.prefilled)

    def rebuild(self, prefilled: int) -> None:
        """Plans the steps that give a new context what the last one had."""
        self._rebuilding = deque(self.history.steps_before(self.next_own, prefilled))
        self.is_ready = True

    def lose_context(self) -> None:
        self.lease = None
        self.is_ready = False
        self.is_sound = False
        self.layers_done = 0
        self._rebuilding.clear()

    def add_time(self, seconds: float) -> None:
        """Counts time for the current segment."""
        if self.segment.is_prefill or self._rebuilding:
            self.stats.prefill_seconds += seconds
        else:
            self.stats.denoising_seconds += seconds

    def record(self, output: Output, began: float, batch_size: int) -> Progress:
        """Gives the decoder the output of its segment, and takes its next one."""
        done = self.segment
        self.layers_done = 0
        if self._rebuilding:
            self.add_time(time.monotonic() - began)
            self._rebuilding.popleft()
            return self.report()
        self.history.record(done)
        following = advance(self._steps, output)
        self.is_sound = not done.is_prefill
        self.add_time(time.monotonic() - began)
        if done.is_prefill:
            return self._progress(following)
        self.stats.steps += 1
        self.stats.batch_sizes += batch_size
        self.stats.positions = max(self.stats.positions, self._reach(done))
        progress = self._progress(following)
        if following and self._generation and self._generation.previews:
            progress = replace(progress, preview=self._decoder.preview())
        return progress

    def truncate(self) -> Progress:
        return replace(self.report(), finish="length")

    def _reach(self, step: Segment) -> int:
        """Returns how many positions of the reply are written, or were predicted by this step."""
        if not self._generation:
            return 0
        last = step.start + int(step.outputs.max()) + self.task.traits.shift
        return max(last + 1 - len(self.task.prompt), len(self._decoder.reply.tokens))

    def _progress(self, following: Segment | None) -> Progress:
        self._unread_tokens = 0
        if following and following.is_prefill:
            self._unread_tokens = max(len(self.task.prompt) - following.start, 0)
        if following:
            self.next_own = following
            return self.report()
        reply = self._decoder.reply
        return replace(self.report(), finish=reply.finish, end=reply.end)

    def report(self) -> Progress:
        reply = self._decoder.reply
        stats = replace(
            self.stats,
            blocks=reply.blocks,
            retries=reply.retries,
            accepted_prediction=reply.accepted_prediction,
        )
        return Progress(
            job=self.number,
            grant=self.grant.serial,
            stats=stats,
            unread_tokens=self._unread_tokens,
            tokens=reply.take_new(),
            scores=reply.take_scores(),
        )
