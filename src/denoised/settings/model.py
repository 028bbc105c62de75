"""Which model to serve, and how to talk to it."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, Json

from denoised.settings.decoding import MOST_TOKENS
from denoised.settings.option import Also, Options


class ModelOptions(Options):
    """Model"""

    config: Path | None = None
    """A TOML file of options. Flags and the environment override it."""
    model: Annotated[Path | None, Also("-m", env="LLAMA_ARG_MODEL")] = None
    """A GGUF file, or any part of a split one. With no model named, the starter is served."""
    hf_repo: Annotated[
        str | None,
        Also("-hf -hfr", env="LLAMA_ARG_HF_REPO", metavar="REPO[:QUANT]"),
        Field(min_length=1),
    ] = None
    """A repository on the Hugging Face hub, or a short name such as `diffusiongemma`."""
    hf_file: Annotated[str | None, Also("-hff", env="LLAMA_ARG_HF_FILE", metavar="NAME")] = None
    """A file of that repository, in place of a quantisation."""
    draft_adapter: Path | None = None
    """A LoRA that applies to the draft pass of self-speculation only: PEFT's folder, or its
    `.safetensors` file beside its `adapter_config.json`."""
    alias: Annotated[str | None, Also("-a", env="LLAMA_ARG_ALIAS")] = None
    """The model's name in the API. Unset is the name in its file."""
    chat_template: bool = True
    """When off, a chat becomes lines of `role: content`, then `assistant: `."""
    chat_template_file: Path | None = None
    """A Jinja template to use in place of the model's own."""
    chat_template_text: Annotated[str | None, Also(env="LLAMA_ARG_CHAT_TEMPLATE")] = None
    """Jinja text, or `chatml`, `llama3` or `bailing2`. `--chat-template` takes it too."""
    chat_template_kwargs: Annotated[
        Json[dict[str, Any]] | None, Also(env="LLAMA_ARG_CHAT_TEMPLATE_KWARGS", metavar="JSON")
    ] = None
    """Variables for the template. A request's own replace them."""
    prefill_assistant: bool = False
    """Continue a last assistant message, unless the request says otherwise."""
    mask_token: Annotated[int | None, Field(ge=0)] = None
    """The id of the mask token, for a conversion that has it wrong."""
    shift_logits: bool | None = None
    """Whether a row predicts the slot after it, for a conversion that has it wrong."""
    max_tokens: Annotated[int | None, Also("-n --n-predict --predict"), Field(le=MOST_TOKENS)] = (
        None
    )
    """The output limit of a request that sets none. Unset is 256 for a masked model; any
    other writes until it ends or its context does."""
    raw: Annotated[bool, Also("-sp --special")] = False
    """Leave thoughts and markers in the reply's text."""
    reasoning: Annotated[Literal["on", "off", "auto"], Also("-rea", env="LLAMA_ARG_REASONING")] = (
        "auto"
    )
    """Whether the model thinks, unless a request says. `auto` leaves it to the chat template."""
    reasoning_format: Annotated[
        Literal["auto", "deepseek", "deepseek-legacy", "none"], Also(env="LLAMA_ARG_THINK")
    ] = "auto"
    """Where thoughts go: to `reasoning_content` (`auto`, `deepseek`), into the content with their
    markers (`none`), or to both, in `<think>` tags (`deepseek-legacy`)."""
    reasoning_budget: Annotated[int, Also(env="LLAMA_ARG_THINK_BUDGET"), Field(ge=-1)] = -1
    """End a thought after this many tokens. -1 is no limit."""
    reasoning_budget_message: Annotated[str, Also(env="LLAMA_ARG_THINK_BUDGET_MESSAGE")] = ""
    """Text that is added to a thought when the budget ends it."""
