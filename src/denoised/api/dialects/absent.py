"""Routes that other servers have and this one lacks. Each says why, and what to use instead."""

from typing import NoReturn

from denoised.api.dialects.dialect import Dialect, PlainRoute
from denoised.errors import NotSupported
from denoised.serving.service import Service

NO_EMBEDDINGS = (
    "a diffusion model makes no embeddings and ranks no texts; serve an embedding model beside it, "
    "as with llama-server --embedding"
)


def absent_route(reason: str, paths: str) -> PlainRoute:
    def refuse(service: Service, **parameters: str) -> NoReturn:
        raise NotSupported(reason)

    return PlainRoute(
        paths=paths.split(),
        summary=reason,
        reply={},
        answer=refuse,
        methods=("GET", "HEAD", "POST", "DELETE"),
        is_listed=False,
    )


ABSENT = Dialect(
    routes=[
        absent_route(
            NO_EMBEDDINGS,
            "/v1/embeddings /embeddings /embedding /v1/rerank /v2/rerank /v1/reranking /rerank "
            "/reranking /v1/score /score",
        ),
        absent_route(
            "these models write only text", "/v1/audio/{rest:path} /v1/images/{rest:path}"
        ),
        absent_route(
            "this server stores nothing; send the whole conversation each time",
            "/v1/files /v1/batches /v1/conversations",
        ),
        absent_route("this server has no slots; /memory shows its contexts", "/slots /slots/{id}"),
        absent_route("merge the adapter into the GGUF file", "/lora-adapters"),
    ]
)
