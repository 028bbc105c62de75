"""API keys, and the names by which audit records know them."""

import hashlib
import hmac

from denoised.errors import StartupError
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
        digests = [(digest_of(key.encode()), label) for key, label in entries]
        self._names = {each: label or f"sha256:{each.hex()[:8]}" for each, label in digests}

    @property
    def required(self) -> bool:
        return bool(self._names)

    def name_of(self, offered: bytes) -> str | None:
        """It takes the same time whichever key matches, and however much of one."""
        digest = digest_of(offered)
        matches = [name for each, name in self._names.items() if hmac.compare_digest(each, digest)]
        return matches[0] if matches else None


def digest_of(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
