"""llama-server's routes, and the properties that its clients read."""

from denoised._version import find_version
from denoised.api.dialects.dialect import Dialect, GeneratingRoute, PlainRoute, TokenisingRoute
from denoised.api.dialects.live import with_previews
from denoised.api.dialects.llama_server.completion import (
    InfillBody,
    LlamaServerWriter,
    PlainCompletionBody,
    PlainCompletionWriter,
)
from denoised.api.dialects.llama_server.tokens import (
    ApplyTemplateBody,
    DetokenizeBody,
    TokenizeBody,
)
from denoised.api.images import MEDIA_MARKER
from denoised.api.schemas import Json, object_schema
from denoised.predecessor.sampler import SamplerFacts
from denoised.serving.service import Service
from denoised.settings.decoding import RANDOM_SEED

_ANY_OBJECT = object_schema()  # `response_fields` can leave out any key
_NO_LIMIT = -1


def _properties(service: Service) -> Json:
    state = service.state
    server = state.facts
    model = state.model
    vocabulary = model.tokenizer.vocabulary
    limit = server.default_limit or _NO_LIMIT
    seed = RANDOM_SEED if service.settings.seed is None else service.settings.seed
    sampler = SamplerFacts.of(server.parameters)
    sampling = {"temperature": sampler.temperature, "top_k": sampler.top_k, "top_p": sampler.top_p}
    return {
        "default_generation_settings": {
            "n_ctx": server.longest,
            "params": {"n_predict": limit, "max_tokens": limit, "seed": seed, **sampling},
        },
        "total_slots": max(state.accounting.budget.pool_size, 1),
        "model_alias": server.name,
        "model_path": server.path,
        "chat_template": model.template.source,
        "chat_template_caps": {
            "supports_tools": model.renderer.has_tools,
            "supports_tool_calls": model.renderer.has_tools,
        },
        "bos_token": vocabulary.spelling(vocabulary.bos),
        "eos_token": vocabulary.spelling(vocabulary.eos),
        "modalities": {"vision": model.vision is not None, "audio": False},
        "media_marker": MEDIA_MARKER,
        "build_info": f"denoised {find_version()}",
        "is_sleeping": False,
    }


LLAMA_SERVER = Dialect(
    routes=[
        GeneratingRoute(
            paths=["/completions"],
            summary="A text completion, as llama-server has it",
            reply=_ANY_OBJECT,
            body=PlainCompletionBody,
            writer=with_previews(LlamaServerWriter),
        ),
        GeneratingRoute(
            paths=["/completion"],
            summary="A text completion, as llama-diffusion-http has it",
            reply=_ANY_OBJECT,
            body=PlainCompletionBody,
            writer=with_previews(PlainCompletionWriter),
        ),
        GeneratingRoute(
            paths=["/infill"],
            summary="The text between two others",
            reply=_ANY_OBJECT,
            body=InfillBody,
            writer=with_previews(LlamaServerWriter),
        ),
        TokenisingRoute(
            paths=["/tokenize"],
            summary="The tokens of a text",
            reply=object_schema(tokens="array"),
            body=TokenizeBody,
        ),
        TokenisingRoute(
            paths=["/detokenize"],
            summary="The text of some tokens",
            reply=object_schema(content="string"),
            body=DetokenizeBody,
        ),
        TokenisingRoute(
            paths=["/apply-template"],
            summary="The prompt of a chat",
            reply=object_schema(prompt="string"),
            body=ApplyTemplateBody,
        ),
        PlainRoute(
            paths=["/props"],
            summary="What llama-server's clients ask",
            reply=object_schema(total_slots="integer"),
            answer=_properties,
            is_quiet=True,
        ),
    ]
)
