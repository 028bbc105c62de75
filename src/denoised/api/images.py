"""Takes the images out of a request's body, for a model that sees, and leaves marks in their place.

This happens before validation, so the rest of a dialect reads text only.
"""

import re
from typing import Any

from denoised.chat.images import GivenImage, mark
from denoised.errors import InvalidRequest, LimitExceeded
from denoised.host.footprint import MIB
from denoised.settings import Settings

MEDIA_MARKER = "<__media__>"  # llama-server's, in the prompt of a completion

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
# Any other URL, or a path. A JPEG in base64 starts with a slash too, but has no dot.
_ELSEWHERE = re.compile(r"[^.:\\]{0,1024}[.:\\]")
_IMAGE_TYPES = ("image", "image_url", "input_image", "computer_screenshot")


class ImageCollector:
    def __init__(self, settings: Settings, owner: str) -> None:
        self.images: list[GivenImage] = []
        self._settings = settings
        self.owner = owner

    def take_from_messages(self, messages: Any, place: str) -> None:
        """Takes a list of messages or of parts, and looks inside the results of tools too."""
        if not isinstance(messages, list):
            return
        for index, entry in enumerate(messages):
            if not isinstance(entry, dict):
                continue
            own_place = f"{place}[{index}]"
            if entry.get("type") in _IMAGE_TYPES and "role" not in entry:
                messages[index] = self._text_for(entry, own_place)
                continue
            for key in ("content", "output"):
                self.take_from_messages(entry.get(key), f"{own_place}.{key}")
            if isinstance(source := entry.get("source"), dict):  # a document's own parts
                self.take_from_messages(source.get("content"), f"{own_place}.source.content")
            if "role" in entry and entry.get("images"):  # as Ollama's clients send them
                marks = self.take_list(entry.pop("images"), f"{own_place}.images")
                content = entry.get("content") or []
                entry["content"] = [*marks, *(content if isinstance(content, list) else [content])]

    def take_list(self, files: Any, place: str) -> list[str]:
        """Takes a list of files in base64, and returns their marks."""
        if not isinstance(files, list):
            raise InvalidRequest(f"{place}: Input should be a list of images", param=place)
        return [self._take(file, f"{place}[{index}]") for index, file in enumerate(files)]

    def take_from_prompt(self, prompt: dict[str, Any], place: str) -> str:
        """Takes llama-server's form of a completion's prompt, and returns its text."""
        text = prompt.get("prompt_string")
        marks = self.take_list(prompt.get("multimodal_data", []), f"{place}.multimodal_data")
        if not isinstance(text, str) or text.count(MEDIA_MARKER) != len(marks):
            param = f"{place}.prompt_string"
            reason = f"Input should be a text with {MEDIA_MARKER} once for each image"
            raise InvalidRequest(f"{param}: {reason}", param=param)
        first, *others = text.split(MEDIA_MARKER)
        return first + "".join(map(str.__add__, marks, others))

    def _text_for(self, part: dict[str, Any], place: str) -> dict[str, str]:
        holder = part.get("image_url") or part.get("source")
        fields = part | holder if isinstance(holder, dict) else part | {"url": holder}
        file = fields.get("data") or fields.get("url")
        text = self._take(file, place, is_low_detail=fields.get("detail") == "low")
        return {"type": "text", "text": text}

    def _take(self, file: Any, param: str, *, is_low_detail: bool = False) -> str:
        heading = _DATA_URL.match(file) if isinstance(file, str) else None
        if not isinstance(file, str) or (not heading and _ELSEWHERE.match(file)):
            raise InvalidRequest(
                f"{param}: this server fetches no URL and opens no file; send the image's data, "
                "as in data:image/png;base64,...",
                param=param,
            )
        data = file[heading.end() :] if heading else file
        settings = self._settings
        if len(data) * 3 // 4 > settings.max_image_mb * MIB:
            reason = f"the image's file has more than {settings.max_image_mb} MiB (--max-image-mb)"
            raise LimitExceeded(f"{param}: {reason}", param=param)
        if len(self.images) == settings.max_images:
            reason = f"the limit of images in a request is {settings.max_images} (--max-images)"
            raise LimitExceeded(f"{param}: {reason}", param=param)
        self.images.append(
            GivenImage(param=param, data=data, is_low_detail=is_low_detail, owner=self.owner)
        )
        return mark(len(self.images) - 1)
