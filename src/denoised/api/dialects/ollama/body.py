"""Reads the bodies of /api/chat and /api/generate."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, StrictBool

from denoised.api.dialects.chat import ChatPromptBody
from denoised.api.dialects.constraints import Format
from denoised.api.dialects.content import NEEDS_PROJECTOR
from denoised.api.dialects.fields import GenerationBody, TokenCount, TopCount, with_suffix
from denoised.api.dialects.messages import Conversation, Effort, Message
from denoised.api.http.bodies import Items, named
from denoised.api.images import ImageCollector
from denoised.api.known_fields import FIELDS, Verdict, harmless, refused
from denoised.chat.images import MARK, joined_lines
from denoised.decoding.parameters import refusal
from denoised.grammar.constraints import Constraint
from denoised.serving.request import Generate, PromptSource, Request

_VERDICTS = {
    **FIELDS,
    **harmless(
        "the server's own flags say how its model is loaded",
        "num_batch num_gpu main_gpu num_thread numa low_vram f16_kv use_mmap use_mlock logits_all "
        "vocab_only embedding_only draft_num_predict",
    ),
    **harmless(
        "a context grows with its request, and a prompt is never cut",
        "num_ctx num_keep truncate shift",
    ),
    **refused("the penalties count line breaks too", "penalize_newline", True),
    **refused("a template is never taken from a request", "template"),
    **refused("this server stores nothing; use /api/chat, with the whole conversation", "context"),
    **refused("these models write only text", "width height steps"),
}
_UNLOADING = 0, "0", "0s", "0m"


class OllamaBody(GenerationBody):
    verdicts: ClassVar[Mapping[str, Verdict]] = _VERDICTS

    options: dict[str, Any] = Field(default_factory=dict)
    """Each is read as a field of the body, so the server's own fields can stand here too."""
    max_tokens: TokenCount = named("num_predict", "max_tokens")
    """The output limit. Zero or less is the server's default."""
    stream: bool = True
    format: Literal["json", ""] | dict[str, Any] = ""
    """The answer is a JSON object, or JSON that is valid under this schema."""
    think: StrictBool | Effort | None = None
    keep_alive: float | str | None = None
    """The model always stays loaded."""
    logprobs: bool = False
    top_logprobs: TopCount = None

    @classmethod
    def flattened(cls, data: dict[str, Any]) -> dict[str, Any]:
        options = data.get("options")
        return options | data | {"options": {}} if isinstance(options, dict) else data

    @property
    @abstractmethod
    def only_loads(self) -> bool:
        """A request with no input asks Ollama to load its model."""

    @property
    def effort(self) -> Effort | None:
        if isinstance(self.think, bool):
            return "high" if self.think else "none"
        return self.think

    def format_constraints(self) -> list[Constraint]:
        if not self.format:
            return []
        schema = self.format if isinstance(self.format, dict) else None
        given = Format.model_validate({"type": "json_object", "schema": schema})
        return given.as_constraints("format")

    def request_for(self, prompts: list[PromptSource], **rest: Any) -> Generate:
        top = (self.top_logprobs or 0) if self.logprobs else None
        return super().request_for(prompts, top_logprobs=top, **rest)

    def loading_request(self) -> Request:
        if self.keep_alive in _UNLOADING:
            raise refusal("keep_alive", "this server never unloads its model; stop it instead")
        return self.request_for([" "]).without_reply()


class OllamaMessage(Message):
    name: str | None = named("tool_name", "name")
    reasoning_content: str | None = named("thinking", "reasoning_content")


class OllamaChatBody(OllamaBody, ChatPromptBody):
    messages: Annotated[Items[OllamaMessage], Field(default_factory=list)]  # type: ignore[assignment]
    """The reply continues a last message that is the assistant's."""

    @property
    def only_loads(self) -> bool:
        return not self.messages

    def to_request(self) -> Request:
        if self.only_loads:
            return self.loading_request()
        functions = [tool.function for tool in self.tools]
        chat = self.chat(self.messages, functions, self.effort or self.reasoning_effort)
        return self.request_for([replace(chat, continues=True)], tools=self.calls(functions))


class OllamaGenerateBody(OllamaBody):
    prompt: str = ""
    system: str = ""
    suffix: str = ""
    """The text after the reply. `prompt` is then the text before it, and has no template."""
    raw: bool = False
    """`prompt` is given to the model as it is, with no template."""
    images: Items[str] = Field(default_factory=list)

    @classmethod
    def take_images(cls, data: dict[str, Any], collector: ImageCollector) -> None:
        if data.get("images"):
            data["images"] = collector.take_list(data["images"], "images")

    @property
    def only_loads(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def to_request(self) -> Request:
        if self.only_loads:
            return self.loading_request()
        if not all(map(MARK.fullmatch, self.images)):
            raise refusal("images", NEEDS_PROJECTOR)
        if self.raw or self.suffix:
            return self._completion()
        messages = [Message(role="system", content=self.system)] if self.system else []
        messages.append(Message(role="user", content=joined_lines([*self.images, self.prompt])))
        return self.request_for([Conversation().chat(messages, [], self.effort)])

    def _completion(self) -> Request:
        self._refuse(("system", "images"), "there is no place for it with `raw` or `suffix`")
        request = self.request_for([self.prompt])
        if not self.suffix:
            return request
        self.check_infill(request, "format" if self.format else "suffix")
        request = replace(request, prompts=replace(request.prompts, is_text=not self.raw))
        return with_suffix(request, self.suffix)
