"""The file of saved replies, from which a stopped evaluation is resumed."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from denoised.errors import StartupError
from denoised.host import system


class SavedReply(BaseModel):
    format_version: Literal[1] = 1
    key: str  # a hash of all that the reply depends on
    line: int
    preset: str
    ran: str | None  # the preset, as the server named it
    reply: str
    finish_reason: str | None
    tokens: int
    steps: int
    seconds: float


def key_of(*parts: object) -> str:
    text = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class Journal:
    """A file that is only appended to, so the replies of other models and options stay in it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.replies: dict[str, SavedReply] = {}
        try:
            with path.open("a+b") as file:
                file.seek(0)
                data = file.read()
        except OSError as error:
            raise self._failure(error) from None
        for line in data.splitlines():
            with suppress(ValidationError):  # a crash can cut a line short
                saved = SavedReply.model_validate_json(line)
                self.replies[saved.key] = saved
        if data.strip() and not self.replies and not data.startswith(b'{"format_version"'):
            raise StartupError(f"{path} holds something other than replies; use --replies")
        self._ends_mid_line = bool(data) and not data.endswith(b"\n")

    def add(self, saved: SavedReply) -> None:
        try:
            with self.path.open("a", encoding="utf-8") as file:
                if self._ends_mid_line:
                    file.write("\n")
                file.write(f"{saved.model_dump_json()}\n")
        except OSError as error:
            raise self._failure(error) from None
        self._ends_mid_line = False
        self.replies[saved.key] = saved

    def _failure(self, error: OSError) -> StartupError:
        reason = system.reason(error)
        return StartupError(f"cannot save replies in {self.path}: {reason}; use --replies")
