"""A thought that a client keeps for us, in a field that it sends back without reading.

The server stores nothing, so the field holds the thought itself. It is encoded, but no secret: a
client can send any thought in its history anyway.
"""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import Annotated

from pydantic import AfterValidator

_PREFIX = "denoised1."


def carrying(thought: str) -> str:
    return _PREFIX + urlsafe_b64encode(thought.encode()).decode()


def _carried_by(field: str) -> str:
    """Returns "" for what another provider wrote."""
    if not field.startswith(_PREFIX):
        return ""
    try:
        return urlsafe_b64decode(field.removeprefix(_PREFIX)).decode()
    except ValueError:
        raise ValueError("it is damaged; send it back as it came") from None


CarriedThought = Annotated[str, AfterValidator(_carried_by)]
