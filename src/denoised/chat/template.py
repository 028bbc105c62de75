"""A model's chat template. It is untrusted code, so it runs in Jinja's immutable sandbox."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError
from jinja2.defaults import DEFAULT_NAMESPACE
from jinja2.sandbox import ImmutableSandboxedEnvironment

from denoised.errors import InvalidRequest, StartupError

PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "

RESERVED_NAMES = frozenset(
    {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}
    | {"raise_exception", "strftime_now", *DEFAULT_NAMESPACE}
)


class ChatTemplate:
    def __init__(self, source: str, *, bos: str = "", eos: str = "") -> None:
        self.source = source
        # These settings and names are the ones that `transformers` gives to a template.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            raise_exception=_refuse, strftime_now=_now, bos_token=bos, eos_token=eos
        )
        try:
            self._template = environment.from_string(source)
        except TemplateSyntaxError as error:
            raise StartupError(
                f"the chat template is broken at line {error.lineno}: {error.message} "
                "Give another with --chat-template-file"
            ) from None

    def render(
        self, messages: list[dict[str, Any]], variables: dict[str, Any] | None = None
    ) -> str:
        try:
            return self._template.render(
                variables or {}, messages=messages, add_generation_prompt=True
            )
        except Exception as error:
            raise InvalidRequest(
                "the model's chat template refused these messages",
                param="messages",
                detail=str(error)[:500].encode(errors="replace").decode(),
            ) from None


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _to_json(value: Any, **layout: Any) -> str:
    # JSON's escapes would garble escaped markers, and Jinja's own filter escapes HTML.
    layout["ensure_ascii"] = False
    return json.dumps(value, **layout)
