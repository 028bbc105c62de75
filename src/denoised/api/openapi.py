"""The OpenAPI document. Routes read their bodies themselves, so FastAPI must be told of them."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from denoised.api.dialects.dialect import Json

_REFERENCE = "#/components/schemas/{model}"


def shape(**kinds: str | list[str]) -> Json:
    """Returns the schema of an object that has at least these keys."""
    properties = {name: {"type": kind} for name, kind in kinds.items()}
    return {"type": "object", "properties": properties, "required": list(kinds)}


_DETAILS = shape(message="string", type="string")
_ERROR = {"type": "object", "properties": {"error": _DETAILS}, "required": ["error"]}
CHOICES = shape(
    id="string", object="string", created="integer", model="string", choices="array", usage="object"
)
RESPONSE = shape(
    id="string", object="string", status="string", model="string", output="array", usage="object"
)
MESSAGE = shape(id="string", type="string", model="string", content="array", usage="object")


def _content(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}


class Document:
    def __init__(self, app: FastAPI) -> None:
        self._app = app
        self._bodies: list[type[BaseModel]] = []

    def route(
        self, summary: str, reply: Json, body: type[BaseModel] | None = None
    ) -> dict[str, Any]:
        """Returns the arguments for FastAPI's `get` or `post`."""
        content = _content(reply)
        if body and "stream" in body.model_fields:
            content["text/event-stream"] = {"schema": {}}
        error = {"description": "An error", "content": _content(_ERROR)}
        responses = {200: {"description": summary, "content": content}, "4XX": error, "5XX": error}
        extra = None
        if body:
            self._bodies += [body] * (body not in self._bodies)
            schema = {"$ref": _REFERENCE.format(model=body.__name__)}
            extra = {"requestBody": {"required": True, "content": _content(schema)}}
        return {
            "summary": summary,
            "responses": responses,
            "openapi_extra": extra,
            "response_model": None,
        }

    def __call__(self) -> Json:
        app = self._app
        if not app.openapi_schema:
            _, found = models_json_schema(
                [(b, "validation") for b in self._bodies], ref_template=_REFERENCE
            )
            document = get_openapi(title=app.title, version=app.version, routes=app.routes)
            app.openapi_schema = document | {"components": {"schemas": found["$defs"]}}
        return app.openapi_schema
