"""API keys, and their labels in audit records."""

import hashlib
import hmac

from denoised.errors import StartupError
from denoised.serving.trace import Key
from denoised.settings import Settings
from denoised.settings.text_files import read_text


class Keys:
    def __init__(self, settings: Settings) -> None:
        entries = [(key, "") for key in settings.api_key]
        if path := settings.api_key_file:
            lines = [line.strip() for line in read_text(path, "--api-key-file").splitlines()]
            found = [line.split(None, 1) for line in lines if line and not line.startswith("#")]
            if not found:
                raise StartupError(f"--api-key-file {path} holds no key; write one on each line")
            entries += [(key, "".join(label)[:64]) for key, *label in found]
        if "api_key" in settings.model_fields_set and not settings.api_key:
            raise StartupError("--api-key is empty; give a key, or leave the option out")
        digests = [(_digest(key.encode()), label) for key, label in entries]
        self._keys = [Key(label or f"sha256:{each[:8]}", each) for each, label in digests]

    @property
    def required(self) -> bool:
        return bool(self._keys)

    def find(self, offered: bytes) -> Key | None:
        """Returns the matching key, if any. The comparison takes constant time."""
        digest = _digest(offered)
        matches = [key for key in self._keys if hmac.compare_digest(key.digest, digest)]
        return matches[-1] if matches else None


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()
