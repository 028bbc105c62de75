"""Turns what the dialects declare into routes, their policies and their OpenAPI entries."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from fastapi import FastAPI, Request
from starlette.responses import JSONResponse, Response

from denoised.api.dialects.dialect import (
    Dialect,
    GeneratingRoute,
    PlainRoute,
    Route,
    TokenisingRoute,
)
from denoised.api.exchange import exchange
from denoised.api.http.limiter import BodyLimiter, BodyReader
from denoised.api.http.paths import Policies
from denoised.api.http.replies import json_response
from denoised.api.http.state import Policy
from denoised.api.openapi import Document, operation
from denoised.serving.service import Service

Endpoint = Callable[[Request], Awaitable[Response]]


def add_dialects(app: FastAPI, service: Service, dialects: Sequence[Dialect]) -> Policies:
    """Adds the dialects' routes to the app, and returns how the middleware is to treat each."""
    routes = [route for dialect in dialects for route in dialect.routes]
    _check_no_clash(routes)
    app.openapi = Document(app, routes)  # type: ignore[method-assign]
    policies = Policies()
    for own_route in app.routes:  # FastAPI's /openapi.json
        policies.add_route(own_route, Policy())
    limiter = BodyLimiter(service.settings, service.workers)
    for dialect in dialects:
        if dialect.prefix:
            policies.add_prefix(dialect.prefix, Policy(errors=dialect.errors))
        for route in dialect.routes:
            endpoint = _endpoint(service, limiter, dialect, route)
            for path in route.paths:
                described = operation(dialect, route, path)
                app.add_api_route(path, endpoint, methods=_methods(route), **described)
                policies.add_route(app.routes[-1], _policy(dialect, route))
    return policies


def _check_no_clash(routes: Sequence[Route]) -> None:
    claims: Counter[str] = Counter()
    for route in routes:
        for method in _methods(route):
            claims.update(f"{method} {path}" for path in route.paths)
    for claim, count in claims.items():
        if count > 1:
            raise ValueError(f"{count} routes claim {claim}")


def _methods(route: Route) -> list[str]:
    return list(route.methods) if isinstance(route, PlainRoute) else ["POST"]


def _policy(dialect: Dialect, route: Route) -> Policy:
    if isinstance(route, PlainRoute):
        return Policy(
            errors=dialect.errors,
            needs_key=route.needs_key,
            checks_origin=route.checks_origin,
            is_quiet=route.is_quiet,
        )
    return Policy(errors=dialect.errors, is_audited=isinstance(route, GeneratingRoute))


def _endpoint(service: Service, limiter: BodyLimiter, dialect: Dialect, route: Route) -> Endpoint:
    async def respond(http: Request) -> Response:
        if isinstance(route, PlainRoute):
            reply = route.answer(service, **http.path_params)
            return reply if isinstance(reply, Response) else JSONResponse(reply)
        reader = BodyReader(limiter, http)
        if isinstance(route, TokenisingRoute):
            return await _tokenise(service, reader, route)
        return await exchange(http, service, reader, route, dialect.framing)

    return respond


async def _tokenise(service: Service, reader: BodyReader, route: TokenisingRoute) -> Response:
    body = await reader.read(route.body, service.sees_images)
    job = partial(body.answer, service.state.model, service.settings)
    answer = await reader.in_thread(job, body.param)
    reader.keep(answer.kept_bytes)
    return await json_response(answer.reply)
