"""A model's chat template, which is untrusted code and runs in Jinja's immutable sandbox."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes, pass_context
from jinja2.defaults import DEFAULT_NAMESPACE
from jinja2.ext import Extension, LoopControlExtension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from denoised.chat.effort import checkpoint
from denoised.errors import InvalidRequest, StartupError

PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
# Those of llama-server's named templates that a diffusion model uses.
NAMED_TEMPLATES = {
    "chatml": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    ),
    "llama3": (
        "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
        "{{ m.content | trim }}<|eot_id|>{% endfor %}"
        "{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' if add_generation_prompt }}"
    ),
    "bailing2": (
        "{{ '<role>SYSTEM</role>detailed thinking off<|role_end|>'"
        " if messages[0].role != 'system' }}"
        "{% for m in messages %}<role>{{ 'HUMAN' if m.role == 'user' else m.role | upper }}</role>"
        "{{ m.content }}<|role_end|>{% endfor %}"
        "{{ '<role>ASSISTANT</role>' if add_generation_prompt }}"
    ),
}

RESERVED_NAMES = frozenset(
    {"messages", "tools", "tools_ts_str", "add_generation_prompt", "bos_token", "eos_token"}
    | {"raise_exception", "strftime_now", *DEFAULT_NAMESPACE}
)


class ChatTemplate:
    def __init__(self, source: str, *, bos: str = "", eos: str = "") -> None:
        self.source = source
        # These settings and names are the ones that `transformers` gives to a template.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[LoopControlExtension, _Generation]
        )
        environment.filters["tojson"] = _to_json
        environment.filters["checkpoint"] = _checkpoint
        environment.globals.update(
            raise_exception=_refuse, strftime_now=_now, bos_token=bos, eos_token=eos
        )
        try:
            self._template = environment.from_string(_stoppable(environment.parse(source)))
        except TemplateSyntaxError as error:
            raise StartupError(
                f"the chat template is broken at line {error.lineno}: {error.message} "
                "Give another with --chat-template-file"
            ) from None

    def render(
        self, messages: list[dict[str, Any]], variables: dict[str, Any] | None = None
    ) -> str:
        return "".join(self.render_in_parts(messages, variables or {}))

    def render_in_parts(
        self, messages: list[dict[str, Any]], variables: dict[str, Any]
    ) -> list[str]:
        """Leaves the parts unjoined, as one is often a message's own text, and may be large."""
        try:
            # llama.cpp gives these two, and without them Llama's templates say that it is 2024.
            today = {"date_string": _now("%d %b %Y"), "datetime": _now("%b %d %Y")}
            variables = {"add_generation_prompt": True} | today | variables
            return list(self._template.generate(variables, messages=messages))
        except Exception as error:
            raise InvalidRequest(
                "the model's chat template refused these messages",
                param="messages",
                detail=str(error)[:500].encode(errors="replace").decode(),
            ) from None


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _stoppable(template: nodes.Template) -> nodes.Template:
    """Starts each loop's and each macro's body with a checkpoint: only they can repeat work."""
    for node in list(template.find_all((nodes.For, nodes.Macro))):
        assert isinstance(node, nodes.For | nodes.Macro)
        call = nodes.Filter(nodes.Const(None), "checkpoint", [], [], None, None)
        node.body.insert(0, nodes.ExprStmt(call).set_lineno(node.lineno))
    template.set_environment(template.environment)  # type: ignore[arg-type]
    return template


@pass_context  # or Jinja would call it once, when it compiles the template
def _checkpoint(*_: Any) -> None:
    checkpoint()


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _to_json(value: Any, **layout: Any) -> str:
    # JSON's escapes would garble escaped markers, and Jinja's own filter escapes HTML.
    layout["ensure_ascii"] = False
    return json.dumps(value, **layout)
