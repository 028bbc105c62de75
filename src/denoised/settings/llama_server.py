"""llama-server's flags and variables: each is rewritten, accepted or refused."""

import re
import sys
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from denoised.errors import StartupError, UsageError

_DRAFT_FLAG = re.compile(
    r"--(spec-|no-spec-|draft|.*-draft$|lookup-cache)"
    r"|-(md|hfd|hfrd|ngld|cd|td|tbd|devd|ctkd|ctvd|otd|n?cmoed|Cr?b?d|lc[sd])$"
)
_DRAFT_REASON = (
    "it is for a draft model, which speeds up models that write a token at a time; "
    "a diffusion model already writes many at once"
)
_VERBOSE = ("-v", "--verbose", "--log-verbose")

_PREFIX = "LLAMA_ARG_"
# Any other variable is named after its flag.
_FLAG_OF_VARIABLE = {
    "BATCH": "--batch-size",
    "CHAT_TEMPLATE": "--chat-template-text",
    "CHECKPOINT_MIN_SPACING_NT": "--checkpoint-min-step",
    "ENDPOINT_METRICS": "--metrics",
    "ENDPOINT_PROPS": "--props",
    "ENDPOINT_SLOTS": "--slots",
    "N_PARALLEL": "--parallel",
    "STATIC_PATH": "--path",
    "THINK": "--reasoning-format",
    "THINK_BUDGET": "--reasoning-budget",
    "THINK_BUDGET_MESSAGE": "--reasoning-budget-message",
    "UBATCH": "--ubatch-size",
}
_OFF = ("0", "false", "off", "disabled")

# Flags that change nothing here, by the reason. `--flag=` takes any value, and `--flag=a|b` a or b.
_ACCEPTED = {
    "chat templates are always Jinja": "--jinja",
    "this server never uses context shift": "--no-context-shift --keep=",
    "tokens are sampled on the device where they can be": "-bs --backend-sampling",
    "the weights are always read in at start-up": "--mmap --no-mmap",
    "contexts are always warmed up": "--warmup --no-warmup",
    "the KV cache is always F16": "-ctk=f16 --cache-type-k=f16 -ctv=f16 --cache-type-v=f16",
    "a layer's KV cache is always on that layer's device": "-kvo --kv-offload",
    "--threads also sets the threads for prefill": "-tb= --threads-batch=",
    "ggml's threads always use their default polling": "--poll= --poll-batch=",
    "each request has its own context, and the prompt cache decides what is kept": (
        "-kvu --kv-unified -no-kvu --no-kv-unified --swa-full --cache-reuse= -sps= "
        "--slot-prompt-similarity= -ctxcp= --ctx-checkpoints= --swa-checkpoints= -cms= "
        "--checkpoint-min-step= --cache-idle-slots --no-cache-idle-slots -dt= --defrag-thold="
    ),
    "there is no /slots endpoint; /memory has that information": "--slots --no-slots",
    "memory is always planned before loading, and -ngl auto fits the layers": "-fit= --fit=",
    "the log has one format": (
        "--log-colors= --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps "
        "--no-log-jsonl --perf --no-perf"
    ),
    "it turns off a feature that this server does not have": (
        "--no-escape -no-ag --no-agent --no-ui-mcp-proxy --no-webui-mcp-proxy "
        "--no-skip-chat-parsing --no-models-autoload --no-cors-credentials --no-reasoning-preserve "
        "--mirostat=0 --dry-multiplier=0|0.0 --xtc-probability=0|0.0 --typical=1|1.0 "
        "--typical-p=1|1.0 --dynatemp-range=0|0.0"
    ),
}
# Flags that cannot be honoured, by the reason. A * matches any characters.
_REFUSED = {
    "this server does not lock pages in memory; turn swap off for the same effect": "--mlock",
    "the KV cache is always F16; a smaller -c saves memory": "-ctk -ctv --cache-type-*",
    "a layer's KV cache is always on that layer's device": "-nkvo --no-kv-offload",
    "tensors are placed by layer; use -ngl, --cpu-moe or --n-cpu-moe": (
        "-ot --override-tensor -ncffn --n-cpu-ffn --moe-cache-* --no-host"
    ),
    "memory is planned with -ngl auto, -c and --memory-safety-margin-mb": (
        "-fitt -fitc --fit-* --kv-unified-per-slot"
    ),
    "there is only one loading mode": "-lm --load-mode -lzm --lazy-mode -dio --direct-io",
    "a prompt that is too long is refused, and never truncated": "--context-shift",
    "templates are always Jinja; --chat-template also takes a few built-in names": "--no-jinja",
    "set CPUs and priorities from outside, with taskset, numactl or nice": (
        "-C -Cr -Cb -Crb --cpu-mask* --cpu-range* --cpu-strict* --prio* --numa"
    ),
    "the model's shape and RoPE come from its file": "--rope-* --yarn-* --override-kv",
    "merge the adapter into the GGUF file; --draft-adapter applies a LoRA to drafts only": (
        "--lora* --control-vector*"
    ),
    "each server runs one model, which you name with -m or -hf": (
        "-mu --model-url -dr --docker-repo --ple --shard --models-* --tags -cl --cache-list "
        "--fim-* --gpt-oss-* --vision-* --embd-gemma-default"
    ),
    "set HF_TOKEN instead, as other users of this machine can see command lines": "-hft --hf-token",
    "set HF_HUB_OFFLINE=1 instead": "--offline",
    "run denoised check to test a file's tensors": "--check-tensors",
    "this sampler is not here; use --temp, --top-k, --top-p, --min-p or the penalties": (
        "--samplers --sampler-seq --sampling-seq --top-nsigma --top-n-sigma --xtc-* --typical* "
        "--dry-* --adaptive-* --dynatemp-* --mirostat*"
    ),
    "set it in each request, with `logit_bias`, `grammar`, `json_schema` or `stop`": (
        "-l --logit-bias --grammar* -j -jf --json-schema* -r --reverse-prompt"
    ),
    "use --reasoning, --reasoning-format or --chat-template-kwargs": (
        "--reasoning-effort --reasoning-preserve --skip-chat-parsing"
    ),
    "a diffusion model does infill in place, without fill-in-the-middle tokens": "--spm-infill",
    "use --mmproj, --no-mmproj-offload or --image-max-tokens": (
        "-mmu -mmdev --mmproj-url --mmproj-device --image-min-tokens --mtmd-*"
    ),
    "this server opens no file that a request names": "--media-*",
    "this server reads text and images, and writes text": (
        "--video-* --tts-* --pooling --embedding* --embd-* --rerank*"
    ),
    "this server does not execute tool calls; the client has to": (
        "--tools* --allow-unauthenticated-tools --mcp-* -ag --agent --ui-mcp-* --webui-mcp-*"
    ),
    "the playground is built in, and has no settings on the server": (
        "--path --ui-config* --webui-config* --connect*"
    ),
    "only the origins can be chosen, with --cors-origin": (
        "--cors-methods --cors-headers --cors-credentials"
    ),
    "the log goes to stderr; see --log-level, --log-raw and --audit-log": (
        "--log-file --log-disable --log-jsonl --log-prompts-dir --log-verbosity -lv --verbosity"
    ),
    "this server never shares its port or unloads its model, and is configured only at start-up": (
        "--reuse-port --sleep-idle-seconds --props --slot-save-path"
    ),
    "it is for llama.cpp's own command line": "-e --escape --completion-bash --usage",
}


class _Accepted(NamedTuple):
    reason: str
    takes_value: bool


def is_flag(word: str) -> bool:
    return bool(re.fullmatch(r"--[\w.-]+|-[a-zA-Z][a-zA-Z-]*", word))


def translated(arguments: list[str], ours: Collection[str]) -> list[str]:
    """Returns the arguments in our own terms, and prints a note on each that is left out."""
    kept: list[str] = []
    rest = deque(arguments)
    while rest:
        word = rest.popleft()
        flag, equals, attached = word.partition("=")
        # The flag's value, if it takes one, is either attached or the next word.
        value_is_next = not equals and bool(rest) and not re.match("-[-a-zA-Z]", rest[0])
        value = attached if equals else None
        if value_is_next:
            value = rest[0]

        if flag == "--chat-template" and value is not None:
            kept.append(f"--chat-template-text={value}")
            if value_is_next:
                rest.popleft()
        elif word in ("-fa", "--flash-attn") and not (value and value.isalnum()):
            kept.append("--flash-attn=on")
        elif word in _VERBOSE:
            kept.append("--log-level=debug")
        elif flag in ours or not is_flag(flag):
            kept.append(word)
        elif accepted := _accepted(flag, value):
            _note(f"{flag} changes nothing here: {accepted.reason}")
            if accepted.takes_value and value_is_next:
                rest.popleft()
        elif reason := _refusal(flag):
            raise UsageError(f"{flag} cannot be honoured: {reason}. Remove the flag")
        else:
            kept.append(word)
    return kept


def variables(
    environment: Mapping[str, str], ours: Collection[str]
) -> Iterator[tuple[str, str, str]]:
    """Yields each variable that stands for a flag of ours, with that flag and its value.

    Any other variable is accepted or refused as its flag is.
    """
    if key := environment.get("LLAMA_API_KEY"):
        yield "LLAMA_API_KEY", "--api-key", key
    for variable, value in environment.items():
        if not variable.startswith(_PREFIX):
            continue
        name = variable.removeprefix(_PREFIX)
        if name.startswith("NO_") and name != "NO_HOST":
            name = name.removeprefix("NO_")
            value = "false"  # llama-server ignores the value of such a variable too
        flag = _FLAG_OF_VARIABLE.get(name) or "--" + name.lower().replace("_", "-")
        if flag in ours:
            yield variable, flag, value
        else:
            _accept_or_refuse(variable, flag, value)


def _accept_or_refuse(variable: str, flag: str, value: str) -> None:
    is_off = value.lower() in _OFF
    meant = f"--no-{flag[2:]}" if is_off else flag
    reason = _refusal(meant)
    accepted = _accepted(meant, value)
    if reason and not accepted:
        raise StartupError(f"{variable} cannot be honoured: {reason}. Unset the variable")
    if accepted := accepted or _accepted(flag, value):
        _note(f"{variable} changes nothing here: {accepted.reason}")
    elif is_off and _refusal(flag):
        _note(f"{variable} changes nothing here: this server lacks what it turns off")
    else:
        _note(f"{variable} is ignored, as no flag has that name")


def _note(text: str) -> None:
    print(f"denoised: {text}", file=sys.stderr)


def _entries(table: dict[str, str]) -> Iterator[tuple[str, str]]:
    for reason, entries in table.items():
        for entry in entries.split():
            yield entry, reason


def _accepted(flag: str, value: str | None) -> _Accepted | None:
    for entry, reason in _entries(_ACCEPTED):
        name, equals, values = entry.partition("=")
        if name == flag and (not values or value in values.split("|")):
            return _Accepted(reason, takes_value=bool(equals))
    return None


def _refusal(flag: str) -> str:
    """Returns why a flag cannot be honoured, or "" if it is not one of those."""
    if _DRAFT_FLAG.match(flag):
        return _DRAFT_REASON
    for pattern, reason in _entries(_REFUSED):
        if fnmatchcase(flag, pattern):
            return reason
    return ""
