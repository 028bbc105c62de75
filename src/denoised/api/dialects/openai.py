"""OpenAI's routes for chats, completions and models."""

from datetime import UTC, datetime

from denoised.api.dialects.chat import ChatBody, ChatWriter
from denoised.api.dialects.completions import CompletionBody, CompletionWriter, FimBody, FimWriter
from denoised.api.dialects.dialect import Dialect, GeneratingRoute, PlainRoute
from denoised.api.dialects.live import with_previews
from denoised.api.schemas import Json, object_schema
from denoised.serving.service import Service
from denoised.serving.state import ServerState

_CHOICES = object_schema(
    id="string", object="string", created="integer", model="string", choices="array", usage="object"
)


def _models(service: Service) -> Json:
    entry = _model_entry(service.state)
    day = datetime.fromtimestamp(entry["created"], UTC).date().isoformat()
    # TypeSafe's SDK reads `models`.
    card = {"name": entry["id"], "description": entry["architecture"], "release_date": day}
    card["capabilities"] = entry["capabilities"]
    page = {"has_more": False, "first_id": entry["id"], "last_id": entry["id"]}  # Anthropic's
    return {"object": "list", "data": [entry], "models": [card], **page}


def _model(service: Service, name: str) -> Json:
    """Every name is the one model's, as it is in a request."""
    return _model_entry(service.state)


def _model_entry(state: ServerState) -> Json:
    server = state.facts
    return {
        "id": server.name,
        "object": "model",
        "created": state.model.created,
        "owned_by": "local",
        # These four are Anthropic's.
        "type": "model",
        "display_name": server.name,
        "created_at": datetime.fromtimestamp(state.model.created, UTC).isoformat(),
        "max_input_tokens": server.longest,
        "architecture": server.architecture,
        "path": server.path,
        "context_length": server.longest,  # OpenRouter's name
        "max_model_len": server.longest,  # vLLM's name
        "input_modalities": ["text", "image"] if state.model.vision else ["text"],
        # llama-server's clients look for "multimodal".
        "capabilities": ["completion", "multimodal"] if state.model.vision else ["completion"],
    }


OPENAI = Dialect(
    routes=[
        GeneratingRoute(
            paths=["/v1/chat/completions", "/chat/completions"],
            summary="A chat completion",
            reply=_CHOICES,
            body=ChatBody,
            writer=with_previews(ChatWriter),
        ),
        GeneratingRoute(
            paths=["/v1/completions"],
            summary="A text completion",
            reply=_CHOICES,
            body=CompletionBody,
            writer=with_previews(CompletionWriter),
        ),
        GeneratingRoute(
            paths=["/v1/fim/completions"],
            summary="A text completion, as Mistral has it",
            reply=_CHOICES,
            body=FimBody,
            writer=with_previews(FimWriter),
        ),
        PlainRoute(
            paths=["/v1/models", "/models"],
            summary="The one model, in a list",
            reply=object_schema(object="string", data="array"),
            answer=_models,
        ),
        PlainRoute(
            paths=["/v1/models/{name:path}"],
            summary="The model",
            reply=object_schema(id="string", created="integer"),
            answer=_model,
        ),
    ]
)
