"""Lets the parser treat a marker's token as text, without confusing it with its spelling.

Inside the parser, a marker's token is a *sign*: a lone surrogate, which decoded text cannot hold.
"""

from collections.abc import Iterable, Mapping

_FIRST_SIGN = 0xDC00


class Signs:
    def __init__(self, markers: Iterable[str], tokens: Mapping[str, int]) -> None:
        """`tokens` has the token of each marker that has one."""
        with_tokens = [marker for marker in markers if marker in tokens]
        self._of_marker = {
            marker: chr(_FIRST_SIGN + index) for index, marker in enumerate(with_tokens)
        }
        self.of_token = {tokens[marker]: sign for marker, sign in self._of_marker.items()}
        self._deletions = dict.fromkeys(map(ord, self._of_marker.values()))

    def of(self, marker: str) -> str:
        """Returns a marker as the parser sees it: its sign, or its spelling if it has no token."""
        return self._of_marker.get(marker, marker)

    def removed(self, text: str) -> str:
        return text.translate(self._deletions)

    def spelled_out(self, text: str, *, but: str) -> str:
        """Replaces each sign with its marker's spelling, but for the sign of one marker."""
        spellings = {ord(sign): marker for marker, sign in self._of_marker.items() if marker != but}
        return text.translate(spellings)


def is_sign(marker: str) -> bool:
    """Tells, of a marker as the parser sees it, whether it is a token and not a spelled-out tag."""
    return len(marker) == 1
