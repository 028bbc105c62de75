"""Keys, browsers and TLS."""

import hashlib
import signal
import ssl

import httpx
import openai
import pytest
import trustme

from denoised.api.app import create_app
from denoised.api.http.capacity import Capacity
from denoised.api.http.keys import Keys
from denoised.errors import StartupError
from denoised.serving.service import Service
from denoised.settings import Settings
from harness.server import Server, refusal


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
        for r in create_app(Service(Settings()), Keys(Settings()), Capacity(4)).routes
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


@pytest.fixture(scope="module")
def public(tmp_path_factory, tiny_file):
    with Server(tmp_path_factory.mktemp("public"), "-m", tiny_file, "--host", "0.0.0.0") as server:
        server.url = server.url.replace("0.0.0.0", "127.0.0.1")
        yield server


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"x-forwarded-host": "other.example"}, 403),
        ({"host": "llm.example"}, 200),
        ({"x-forwarded-host": "llm.example"}, 200),
        ({"sec-fetch-site": "same-origin"}, 200),
        ({"x-denoised-playground": "1"}, 200),
    ],
)
def test_the_origin_is_checked_on_every_address_and_behind_a_proxy(public, headers, status):
    headers = {"origin": "https://llm.example"} | headers
    assert public.http.get("/memory", headers=headers).status_code == status


def test_another_site_gets_no_leave_to_pose_as_the_playground(public):
    asked = {"origin": "https://other.example", "access-control-request-method": "POST"}
    asked["access-control-request-headers"] = "x-denoised-playground"
    assert public.http.options("/v1/completions", headers=asked).status_code == 403


def test_the_policy_is_strict_and_the_page_can_be_turned_off(tiny, serve):
    policy = tiny.http.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    assert tiny.http.get("/page/%2e%2e/errors.py").status_code == 404
    assert serve("--no-playground").http.get("/").status_code == 404


def test_the_name_of_an_allowed_origin_is_an_allowed_host(locked):
    hosts = "app.example", "other.example"
    statuses = [locked.http.get("/health", headers={"host": host}).status_code for host in hosts]
    assert statuses == [200, 403]


def test_either_header_may_hold_the_key(locked):
    for token, key, status in [("x", "key-one", 200), ("key-one", "x", 200), ("x", "y", 401)]:
        headers = bearer(token) | {"x-api-key": key}
        assert locked.http.get("/memory", headers=headers).status_code == status


def test_sighup_reads_the_key_file_again_unless_it_is_broken(serve, tmp_path):
    (path := tmp_path / "keys").write_text("old\nkept\n")
    server = serve("--api-key-file", path, "--api-key", "given")

    def working():
        keys = ("old", "kept", "new", "given")
        return [key for key in keys if server.http.get("/memory", headers=bearer(key)).is_success]

    path.write_text("kept\nnew\n")
    server.process.send_signal(signal.SIGHUP)
    server.wait_for_log("read the API keys again")
    assert working() == ["kept", "new", "given"]
    for spoil, reason in [(lambda: path.write_text(""), "holds no key"), (path.unlink, "No such")]:
        spoil()
        server.process.send_signal(signal.SIGHUP)
        server.wait_for_log(f"the API keys stay as they were: .*{reason}")
        assert working() == ["kept", "new", "given"]


@pytest.mark.parametrize("prefix", ["/v1", "/llm"])
def test_a_prefix_hides_no_route_and_a_closing_slash_changes_none(serve, prefix):
    server = serve("--api-prefix", prefix)
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    for path in ("/v1/messages", f"{prefix}/v1/messages", f"{prefix}/v1/messages/"):
        assert server.http.post(path, json=body).json()["type"] == "message"
    assert "content" not in server.complete(max_tokens=1).json()  # it is not /completions
    for path in ("/v1/models/tiny", f"{prefix}/health/", f"{prefix}/v1/models/", f"{prefix}/"):
        assert server.http.get(path).status_code == 200
    assert server.http.get(prefix).headers["location"] == f"{prefix}/"


def test_a_key_from_the_environment_public_metrics_and_a_proxys_name(serve):
    server = serve(
        "--public-metrics", "--allowed-host", "LLM.example", env={"DENOISED_API_KEY": "k"}
    )
    statuses = [
        server.http.get(p, headers={"host": "llm.example"}).status_code
        for p in ("/metrics", "/memory")
    ]
    assert statuses == [200, 401]
    server.closing_record(server.http.post("/v1/completions", json={}, headers=bearer("k")))
    assert "key=" not in server.http.get("/metrics").text


def test_listening_beyond_loopback_without_a_key_warns(public, tiny):
    assert "set --api-key" in public.log
    assert "set --api-key" not in tiny.log


def test_what_would_leave_the_server_open_by_mistake_is_refused(tmp_path, tiny_file):
    (tmp_path / "keys").write_text("# none yet\n")
    (tmp_path / "c.toml").write_text("api_key = 123456")
    assert "holds no key" in refusal("-m", tiny_file, "--api-key-file", tmp_path / "keys")
    assert "--api-key is empty" in refusal("-m", tiny_file, "--api-key", "")
    assert "123456" not in refusal("--config", tmp_path / "c.toml")


def test_a_key_file_that_is_not_text_is_refused(tmp_path):
    (tmp_path / "keys").write_bytes(b"a-key-that-was-padded\0\n")
    with pytest.raises(StartupError, match="save it as UTF-8"):
        Keys(Settings(api_key_file=tmp_path / "keys"))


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
