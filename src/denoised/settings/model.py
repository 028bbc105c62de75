"""Which model to serve, and how to talk to it."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, Json

from denoised.decoding.parameters import MOST_TOKENS
from denoised.settings.option import Also, Options


class ModelOptions(Options):
    """Model"""

    config: Path | None = None
    """Read options from this TOML file. Flags and environment variables override it."""
    model: Annotated[Path | None, Also(flags="-m")] = None
    """The GGUF file to serve, or any part of a split one. If you name no model, the server runs the
    starter, a small demonstration model."""
    hf_repo: Annotated[
        str | None,
        Also(flags="-hf -hfr", metavar="REPO[:QUANT]"),
        Field(min_length=1),
    ] = None
    """Download and serve a model from this Hugging Face repository, or by a short name such as
    `diffusiongemma`."""
    hf_file: Annotated[str | None, Also(flags="-hff", metavar="NAME")] = None
    """The file to download from `--hf-repo`, instead of choosing one by its quantisation."""
    draft_adapter: Path | None = None
    """A LoRA adapter that is applied only to the draft pass of self-speculation. Give a PEFT
    folder, or a `.safetensors` file that has its `adapter_config.json` beside it."""
    alias: Annotated[str | None, Also(flags="-a")] = None
    """The model's name in the API. The default is the name stored in the GGUF file."""
    chat_template: bool = True
    """Format chats with a chat template. When off, the prompt is one `role: content` line per
    message, followed by `assistant: `."""
    chat_template_file: Path | None = None
    """A Jinja template to use in place of the model's own."""
    chat_template_text: str | None = None
    """A chat template to use in place of the model's own: Jinja source, or one of the names
    `chatml`, `llama3` and `bailing2`. `--chat-template VALUE` does the same."""
    chat_template_kwargs: Annotated[Json[dict[str, Any]] | None, Also(metavar="JSON")] = None
    """Extra variables for the chat template, as a JSON object. Those that a request sends take
    precedence."""
    prefill_assistant: bool = False
    """If a chat ends with an assistant message, continue that message instead of starting a new
    one. A request can override this."""
    mask_token: Annotated[int | None, Field(ge=0)] = None
    """Override the id of the mask token. Use it if the GGUF file has a wrong one, or none."""
    shift_logits: bool | None = None
    """Override whether the logits at each position predict the next position's token (on) or its
    own (off). Use it if the GGUF file has this wrong."""
    max_tokens: Annotated[
        int | None, Also(flags="-n --n-predict --predict"), Field(le=MOST_TOKENS)
    ] = None
    """The most tokens to generate for a request that sets no limit of its own. By default a reply
    runs to an end token or to the end of the model's context. The starter model stops at 1024."""
    raw: Annotated[bool, Also(flags="-sp --special")] = False
    """Leave the model's reasoning and its special tokens in the reply's text."""
    reasoning: Annotated[Literal["on", "off", "auto"], Also(flags="-rea")] = "auto"
    """Whether the model reasons before it answers. `auto` leaves that to the chat template. A
    request can override this."""
    reasoning_format: Literal["auto", "deepseek", "deepseek-legacy", "none"] = "auto"
    """Where the model's reasoning is returned. `auto` and `deepseek` put it in `reasoning_content`.
    `none` leaves it in `content`, with the model's own markers. `deepseek-legacy` puts it in both,
    with `<think>` tags in `content`."""
    reasoning_budget: Annotated[int, Field(ge=-1)] = -1
    """End the model's reasoning after this many tokens. -1 means no limit."""
    reasoning_budget_message: str = ""
    """Text to append to the reasoning when `--reasoning-budget` cuts it short."""

    @property
    def output_limit(self) -> int | None:
        """The limit that `--max-tokens` sets. Zero or less sets none."""
        return self.max_tokens if self.max_tokens and self.max_tokens > 0 else None
