"""Keys, browsers and TLS."""

import hashlib
import ssl

import httpx
import openai
import pytest
import trustme

from denoised.api.app import create_app
from denoised.serving.service import Service
from denoised.settings import Settings
from scripts.support.server import Server, refusal


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def locked(tmp_path_factory, tiny_file):
    folder = tmp_path_factory.mktemp("locked")
    (folder / "keys").write_bytes(b"\xef\xbb\xbf# who\r\nkey-of-file  night batch\r\n\r\n")
    flags = (
        "--api-key",
        "key-one,key-two",
        "--api-key",
        "key-three",
        "--api-key-file",
        folder / "keys",
    )
    with Server(
        folder, "-m", tiny_file, *flags, "--cors-origin", "https://app.example", "--metrics"
    ) as server:
        yield server


def test_every_route_but_the_probes_and_the_page_needs_a_key(locked):
    routes = [
        (m, r.path.replace("{name:path}", "tiny"))
        for r in create_app(Service(Settings())).routes
        for m in r.methods
    ]
    assert len(routes) > 12
    for method, path in [
        *routes,
        ("GET", "/nope"),
        ("GET", "/health/../memory"),
        ("GET", "/health%2f"),
    ]:
        for headers in ({}, bearer("key-on"), bearer("key-one1"), {"authorization": "key-one"}):
            status = locked.http.request(method, path, headers=headers).status_code
            is_open = path in ("/health", "/v1/health", "/livez", "/") or path.startswith("/page/")
            assert status == (200 if is_open else 401), path
        assert locked.http.request(method, path, headers=bearer("key-two")).status_code != 401


def test_a_crafted_host_does_not_change_the_path_that_is_checked(locked):
    assert locked.http.get("/memory", headers={"host": "localhost/health?"}).status_code in (
        400,
        401,
        403,
    )


def test_records_name_the_key_and_never_hold_it(locked):
    def name(headers):
        body = {"prompt": "x", "max_tokens": 1}
        return locked.closing_record(locked.http.post("/completion", json=body, headers=headers))

    assert name(bearer("key-of-file"))["api_key"] == "night batch"
    assert (
        name({"x-api-key": "key-three"})["api_key"]
        == "sha256:" + hashlib.sha256(b"key-three").hexdigest()[:8]
    )
    assert name(bearer("key-wrong"))["cause"] == "invalid_api_key"
    assert "key-" not in locked.log + locked.audit_path.read_text()
    with pytest.raises(openai.AuthenticationError):
        locked.sdk.models.list()


def test_a_departure_is_seen_through_keys_cors_and_metrics(locked):
    headers = bearer("key-one") | {"origin": "https://app.example"}
    body = {"prompt": "x", "max_tokens": 4000, "stream": True, "dual_cache": False}
    with locked.http.stream("POST", "/completion", json=body, headers=headers) as response:
        assert response.headers["access-control-allow-origin"] == "https://app.example"
    assert locked.closing_record(response)["cause"] == "cancelled"


def test_cors_is_closed_unless_an_origin_is_named(locked, tiny):
    def preflight(server, origin):
        headers = {
            "origin": origin,
            "access-control-request-method": "POST",
            "access-control-request-headers": "authorization",
        }
        return server.http.options("/v1/chat/completions", headers=headers).headers.get(
            "access-control-allow-origin"
        )

    assert preflight(locked, "https://app.example") == "https://app.example"
    assert (
        preflight(locked, "https://other.example") is preflight(tiny, "https://app.example") is None
    )


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "rebound.example"}, 403),
        ({"host": "localhost.rebound.example:80"}, 403),
        ({"origin": "https://other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "[::1]:8081"}, 200),
        ({"host": "localhost:8081", "origin": "http://localhost:8081"}, 200),
    ],
)
def test_on_loopback_host_and_origin_are_checked(tiny, headers, status):
    assert tiny.http.get("/memory", headers=headers).status_code == status


def test_a_key_from_the_environment_public_metrics_and_a_proxys_name(serve):
    server = serve(
        "--public-metrics", "--allowed-host", "LLM.example", env={"DENOISED_API_KEY": "k"}
    )
    statuses = [
        server.http.get(p, headers={"host": "llm.example"}).status_code
        for p in ("/metrics", "/memory")
    ]
    assert statuses == [200, 401]


def test_listening_beyond_loopback_without_a_key_warns(serve, tiny):
    assert "set --api-key" in serve("--host", "0.0.0.0").log
    assert "set --api-key" not in tiny.log


def test_what_would_leave_the_server_open_by_mistake_is_refused(tmp_path, tiny_file):
    (tmp_path / "keys").write_text("# none yet\n")
    (tmp_path / "c.toml").write_text("api_key = 123456")
    assert "holds no key" in refusal("-m", tiny_file, "--api-key-file", tmp_path / "keys")
    assert "--api-key is empty" in refusal("-m", tiny_file, "--api-key", "")
    assert "123456" not in refusal("--config", tmp_path / "c.toml")


def test_tls(serve, tmp_path, tiny_file):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert")
    issued.private_key_pem.write_to_path(tmp_path / "key")
    server = serve("--ssl-cert-file", tmp_path / "cert", "--ssl-key-file", tmp_path / "key")
    body = {"prompt": "x", "max_tokens": 9, "stream": True}
    assert httpx.post(f"{server.url}/completion", json=body, verify=context).text.endswith(
        "[DONE]\n\n"
    )
    assert "cannot use --ssl-cert-file" in refusal(
        "-m", tiny_file, "--ssl-cert-file", tmp_path / "key"
    )


def test_require_gpu(tiny_file):
    assert "add --gpus all" in refusal("-m", tiny_file, env={"DENOISED_REQUIRE_GPU": "true"})
