"""The API keys: those of the options, and those of the key file."""

import hashlib
import hmac

import structlog

from denoised.errors import StartupError
from denoised.settings import Settings
from denoised.settings.text_files import read_text
from denoised.telemetry.trace import Key

log = structlog.get_logger()

_LONGEST_LABEL = 64


class Keys:
    def __init__(self, settings: Settings) -> None:
        self._path = settings.api_key_file
        self._given = [_key(secret) for secret in settings.api_key]
        self._from_file = self._read_file()
        if "api_key" in settings.model_fields_set and not settings.api_key:
            raise StartupError("--api-key is empty; give a key, or leave the option out")

    @property
    def required(self) -> bool:
        return bool(self._given or self._from_file)

    def find(self, offered: bytes) -> Key | None:
        """Returns the matching key, if any. The comparison takes constant time."""
        digest = _digest(offered)
        keys = self._given + self._from_file
        matches = [key for key in keys if hmac.compare_digest(key.digest, digest)]
        return matches[-1] if matches else None

    def reload(self) -> None:
        if not self._path:
            return
        try:
            self._from_file = self._read_file()
        except StartupError as error:
            log.error(f"the API keys stay as they were: {error}")
        else:
            log.info(f"read the API keys again: {self._path} has {len(self._from_file)}")

    def _read_file(self) -> list[Key]:
        if not self._path:
            return []
        text = read_text(self._path, "--api-key-file")
        if "\0" in text:
            raise StartupError(f"--api-key-file {self._path} is not text; save it as UTF-8")
        keys = []
        for line in map(str.strip, text.splitlines()):
            if line and not line.startswith("#"):
                secret_and_label = line.split(maxsplit=1)
                keys.append(_key(*secret_and_label))
        if not keys:
            raise StartupError(f"--api-key-file {self._path} holds no key; write one on each line")
        return keys


def _key(secret: str, label: str = "") -> Key:
    digest = _digest(secret.encode())
    return Key(label[:_LONGEST_LABEL] or f"sha256:{digest[:8]}", digest)


def _digest(secret: bytes) -> str:
    return hashlib.sha256(secret).hexdigest()
