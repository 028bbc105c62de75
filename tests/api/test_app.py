"""The app as `create_app` makes it, which is all that a Ray replica has. No model is loaded."""

import asyncio
import json

import httpx
import pytest

from denoised.api.app import create_app
from denoised.api.dialects.dialect import Dialect, PlainRoute
from denoised.api.http.capacity import Capacity
from denoised.api.http.keys import Keys
from denoised.serving.service import Service
from denoised.settings import Settings

SITE = "https://site.example"


def client_of(service, *dialects):
    app = create_app(service, Keys(service.settings), Capacity(4), dialects)
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")


def plain_route(path, **options):
    def answer(service, **parameters):
        return {"path": path}

    return PlainRoute(paths=[path], summary="A route", reply={}, answer=answer, **options)


async def begin_post(http, go_on):
    """Starts a POST whose body waits for `go_on`, and returns once the app is reading it."""
    is_read = asyncio.Event()

    async def body():
        is_read.set()
        await go_on.wait()
        yield b"{}"

    post = asyncio.create_task(http.post("/tokenize", content=body()))
    await is_read.wait()
    return post


def test_a_post_beyond_the_capacity_is_refused_and_recorded(tmp_path):
    log = tmp_path / "audit.jsonl"

    async def run():
        service = Service(Settings(audit_log=log, cors_origin=[SITE]))
        go_on = asyncio.Event()
        async with client_of(service) as http:
            held = [await begin_post(http, go_on) for _ in range(3)]
            refused = await http.post("/v1/messages", json={}, headers={"origin": SITE})
            assert (await http.get("/livez")).status_code == 200
            go_on.set()
            await asyncio.gather(*held)
            assert "loading" in (await http.post("/tokenize", json={})).text
        await service.recorder.settle()
        return refused

    refused = asyncio.run(run())
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert refused.json()["error"]["type"] == "overloaded_error"
    assert refused.headers["access-control-allow-origin"] == SITE
    (record,) = map(json.loads, log.read_text().splitlines())
    assert record["cause"] == "too_many_connections"
    assert record["x_request_id"] == refused.headers["x-request-id"]


def test_an_open_route_does_not_open_a_closed_one_that_shares_its_path():
    routes = [
        plain_route("/toy/{name}", needs_key=False),
        plain_route("/toy/secret", methods=["DELETE"]),
        plain_route("/v1/models/open", needs_key=False),  # /v1/models/{name} comes first
    ]

    async def run():
        async with client_of(Service(Settings(api_key=["k"])), Dialect(routes=routes)) as http:
            assert (await http.get("/toy/secret")).json() == {"path": "/toy/{name}"}
            assert (await http.delete("/toy/secret")).status_code == 401
            assert (await http.get("/v1/models/open")).status_code == 401

    asyncio.run(run())


def test_two_dialects_cannot_claim_one_route():
    with pytest.raises(ValueError, match="2 routes claim GET /props"):
        client_of(Service(Settings()), Dialect(routes=[plain_route("/props")]))
