"""The OpenAPI document. Routes read their bodies themselves, so FastAPI must be told of them."""

from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema
from starlette.responses import Response
from starlette.routing import compile_path

from denoised.api.dialects.dialect import Dialect, GeneratingRoute, PlainRoute, Route
from denoised.api.schemas import Json

_REFERENCE = "#/components/schemas/{model}"
_JSON = "application/json"


def operation(dialect: Dialect, route: Route, path: str) -> dict[str, Any]:
    """Returns the arguments of FastAPI's `add_api_route` that describe one path of a route."""
    success = {"description": route.summary, "content": _reply_content(dialect, route)}
    error = {"description": "An error", "content": {_JSON: {"schema": dialect.errors.schema}}}
    return {
        "summary": route.summary,
        "responses": {200: success, "4XX": error, "5XX": error},
        "openapi_extra": _inputs(route, path),
        "include_in_schema": not isinstance(route, PlainRoute) or route.is_listed,
        # These two keep FastAPI from adding a reply of its own guessing.
        "response_model": None,
        "response_class": Response,
    }


def _reply_content(dialect: Dialect, route: Route) -> Json:
    media_type = route.media_type if isinstance(route, PlainRoute) else _JSON
    content = {media_type: {"schema": route.reply}}
    if isinstance(route, GeneratingRoute) and "stream" in route.body.model_fields:
        content[dialect.framing.media_type] = {"schema": {}}
    return content


def _inputs(route: Route, path: str) -> Json:
    inputs: Json = {}
    _, _, parameters = compile_path(path)
    if parameters:
        inputs["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in parameters
        ]
    if not isinstance(route, PlainRoute):
        schema = {"$ref": _REFERENCE.format(model=route.body.__name__)}
        inputs["requestBody"] = {"required": True, "content": {_JSON: {"schema": schema}}}
    return inputs


class Document:
    """Stands in for `FastAPI.openapi`, and adds the schemas of the bodies."""

    def __init__(self, app: FastAPI, routes: Sequence[Route]) -> None:
        self._app = app
        self._bodies = [route.body for route in routes if not isinstance(route, PlainRoute)]

    def __call__(self) -> Json:
        app = self._app
        if not app.openapi_schema:
            _, schemas = models_json_schema(
                [(body, "validation") for body in self._bodies], ref_template=_REFERENCE
            )
            document = get_openapi(title=app.title, version=app.version, routes=app.routes)
            app.openapi_schema = document | {"components": {"schemas": schemas["$defs"]}}
        return app.openapi_schema
