"""The routes of Ollama's API, and what they say of the one model."""

import hashlib
import math
from collections import Counter
from datetime import UTC, datetime

from denoised._version import find_version
from denoised.api.dialects.absent import NO_EMBEDDINGS, absent_route
from denoised.api.dialects.dialect import Dialect, GeneratingRoute, PlainRoute
from denoised.api.dialects.ollama.body import OllamaChatBody, OllamaGenerateBody
from denoised.api.dialects.ollama.writer import OllamaChatWriter, OllamaGenerateWriter, ollama_error
from denoised.api.errors import ErrorShape
from denoised.api.framing import Framing
from denoised.api.schemas import Json, object_schema
from denoised.errors import InvalidRequest
from denoised.host.footprint import HOST
from denoised.runtime.ggml import ggml
from denoised.serving.service import Service
from denoised.serving.state import ServerState

# Clients compare this with the release of Ollama that brought a feature. Logprobs are the latest.
_API_VERSION = "0.12.11"
_NEVER = "2999-01-01T00:00:00Z"
_REPLY = object_schema(model="string", created_at="string", done="boolean")
_MODELS = object_schema(models="array")


def _tags(service: Service) -> Json:
    return {"models": [_entry(service.state)]}


def _running(service: Service) -> Json:
    state = service.state
    loaded = state.accounting.budget.loaded
    memory = {
        "size": sum(loaded.values()),
        "size_vram": sum(loaded.values()) - loaded[HOST],
        "expires_at": _NEVER,
        "context_length": state.facts.longest,
    }
    return {"models": [_entry(state) | memory]}


def _show(service: Service) -> Json:
    state = service.state
    facts = state.facts
    entry = _entry(state)
    return {
        **{key: entry[key] for key in ("details", "capabilities", "modified_at")},
        "template": state.model.template.source,
        "model_info": {
            "general.architecture": facts.architecture,
            "general.basename": facts.name,
            "general.parameter_count": _parameter_count(state),
            f"{facts.architecture}.context_length": facts.longest,
        },
    }


def _version(service: Service) -> Json:
    return {"version": _API_VERSION, "denoised": find_version()}


def _entry(state: ServerState) -> Json:
    facts = state.facts
    model = state.model
    size = sum(part.opened.st_size for part in model.description.file.parts)
    count = _parameter_count(state)
    return {
        "name": facts.name,
        "model": facts.name,
        "modified_at": datetime.fromtimestamp(model.created, UTC).isoformat(),
        "size": size,
        # Clients tell models apart by this. To hash the weights would take minutes.
        "digest": hashlib.sha256(f"{facts.name} {size} {model.created}".encode()).hexdigest(),
        "details": {
            "parent_model": "",
            "format": "gguf",
            "family": facts.architecture,
            "families": [facts.architecture],
            "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
            "quantization_level": _quantisation(state),
            "context_length": facts.longest,
        },
        "capabilities": _capabilities(state),
    }


def _parameter_count(state: ServerState) -> int:
    return sum(math.prod(tensor.shape) for tensor in state.model.description.file.tensors.values())


def _quantisation(state: ServerState) -> str:
    """Returns the type that most of the weights' bytes have."""
    sizes: Counter[int] = Counter()
    for tensor in state.model.description.file.tensors.values():
        sizes[tensor.kind] += tensor.size
    return str(ggml.type_name(max(sizes, key=sizes.__getitem__)).decode()).upper()


def _capabilities(state: ServerState) -> list[str]:
    model = state.model
    found = {
        "completion": True,
        "tools": model.renderer.has_tools,
        "thinking": bool(model.syntax.thoughts),
        "vision": model.vision is not None,
        "insert": _fills_holes(state),
    }
    return [name for name, is_there in found.items() if is_there]


def _fills_holes(state: ServerState) -> bool:
    try:
        state.facts.parameters.extra_tokens(1, may_be_cut=False)
    except InvalidRequest:
        return False
    return True


OLLAMA = Dialect(
    routes=[
        GeneratingRoute(
            paths=["/api/chat"],
            summary="A chat, as Ollama has it",
            reply=_REPLY,
            body=OllamaChatBody,
            writer=OllamaChatWriter,
        ),
        GeneratingRoute(
            paths=["/api/generate"],
            summary="The reply to one prompt, as Ollama has it",
            reply=_REPLY,
            body=OllamaGenerateBody,
            writer=OllamaGenerateWriter,
        ),
        PlainRoute(
            paths=["/api/tags"],
            summary="The one model, in Ollama's list",
            reply=_MODELS,
            answer=_tags,
            is_quiet=True,
        ),
        PlainRoute(
            paths=["/api/ps"],
            summary="The one model, and its memory",
            reply=_MODELS,
            answer=_running,
            is_quiet=True,
        ),
        PlainRoute(
            paths=["/api/show"],
            summary="What the model can do, whatever name is sent",
            reply=object_schema(details="object", model_info="object", capabilities="array"),
            answer=_show,
            methods=("POST",),
        ),
        PlainRoute(
            paths=["/api/version"],
            summary="The release of Ollama whose API this is",
            reply=object_schema(version="string"),
            answer=_version,
            is_quiet=True,
        ),
        absent_route(NO_EMBEDDINGS, "/api/embed /api/embeddings"),
        absent_route(
            "this server has one model, which is named when it starts: denoised serve NAME",
            "/api/pull /api/push /api/create /api/copy /api/delete /api/blobs/{digest}",
        ),
    ],
    framing=Framing(media_type="application/x-ndjson", end="\n"),
    errors=ErrorShape(body=ollama_error, schema=object_schema(error="string")),
    prefix="/api/",
)
