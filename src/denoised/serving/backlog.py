"""Limits the memory of replies that are written but not yet sent."""

from collections.abc import Callable

from denoised.errors import IntakeFull, LimitExceeded, RequestError
from denoised.host.footprint import MIB
from denoised.serving.events import Part


class Backlog:
    """A reply's size is not known in advance, so past the limit the largest one is ended."""

    def __init__(self, limit_mb: int) -> None:
        self.limit = limit_mb * MIB
        self.total = 0
        self.replies: set[Unsent] = set()

    def open(self, end: Callable[[RequestError], None]) -> "Unsent":
        unsent = Unsent(self, end)
        self.replies.add(unsent)
        return unsent

    def enforce(self) -> None:
        if self.total > self.limit:
            largest = max(self.replies, key=lambda unsent: unsent.size)
            largest.fail(self._refusal(largest.size))

    def _refusal(self, size: int) -> RequestError:
        numbers = {"amount": self.total, "limit": self.limit}
        if size > self.limit:
            message = (
                f"max_tokens: the unsent reply is above the limit of {self.limit} bytes "
                "(--max-unsent-mb); ask for fewer tokens, choices or logprobs, or read a stream"
            )
            return LimitExceeded(message, param="max_tokens", numbers=numbers)
        message = "the server holds too many large replies (--max-unsent-mb); try again soon"
        return IntakeFull(message, numbers=numbers, retry_after=2)


class Unsent:
    """One reply's share of the backlog."""

    def __init__(self, backlog: Backlog, end: Callable[[RequestError], None]) -> None:
        self._backlog = backlog
        self._end = end
        self.size = 0

    def add(self, part: Part) -> None:
        self._change(part.memory)
        self._backlog.enforce()

    def remove(self, part: Part) -> None:
        self._change(-part.memory)

    def fail(self, error: RequestError) -> None:
        self.close()
        self._end(error)

    def close(self) -> None:
        self._change(-self.size)
        self._backlog.replies.discard(self)

    def _change(self, size: int) -> None:
        if self in self._backlog.replies:
            self.size += size
            self._backlog.total += size
