"""The API key, TLS and CORS."""

import base64
import os
import ssl
import subprocess

import aiohttp
import openai
import pytest
from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware

import aiodag_server
from aiodag.client import Client
from aiodag_server.errors import UsageError
from aiodag_server.http.server.listening import exposure_warning, tls_context
from aiodag_server.settings import Settings
from tests.service.graphs import shout
from tests.service.serving import WAYS, app_of, run_command, serve_command, serving, status
from tests.support import ROOT

KEY = "open-sesame"
BEARER = {"authorization": f"Bearer {KEY}"}
BASIC = {"authorization": "Basic " + base64.b64encode(f"anyone:{KEY}".encode()).decode()}
ORIGIN = "https://app.example"
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
PROBES = {"/healthz", "/readyz", "/health", "/v2/health/live", "/v2/health/ready"}


@pytest.fixture(scope="module", params=WAYS)
async def server(request):
    async with serving(app_of(request.param, shout, api_key=f"{KEY}\n")) as served:
        yield served


async def test_every_route_but_the_probes_needs_the_key_and_says_so_in_its_protocols_shape(http):
    routes = [each for each in aiodag_server.router(shout).routes if hasattr(each, "methods")]  # Not the WebSocket.
    assert {route.path for route in routes} > PROBES
    for route in routes:
        (method,), path = route.methods, route.path_format.format(name="shout", version=1)
        async with http.request(method, path) as response:
            assert response.status == (200 if path in PROBES else 401), path
            body = await response.json(content_type=None)
        if method == "HEAD":
            assert body is None
        elif path.startswith(("/v1", "/v2/rerank")):
            assert body["error"]["code"] == "invalid_api_key"
        elif path not in PROBES:
            assert "API key" in body["error" if path.startswith("/v2") else "detail"]
            assert response.headers["www-authenticate"].startswith("Bearer")
        assert await status(http.request(method, path, headers=BEARER)) != 401


@pytest.mark.parametrize(
    ("headers", "on_get", "on_post"),
    [
        (BEARER, 200, 200),
        ({"authorization": f"bearer  {KEY}"}, 200, 200),
        ({"x-api-key": KEY, "authorization": "Bearer the-proxys-own"}, 200, 200),
        (BASIC, 200, 401),
        ({"authorization": KEY}, 401, 401),
        ({"authorization": f"Bearer {KEY[:-1]}"}, 401, 401),
        ({"authorization": f"Bearer {KEY}é"}, 401, 401),
        ({"authorization": "Basic a"}, 401, 401),
        ({"authorization": "Bearer", "x-api-key": ""}, 401, 401),
    ],
)
async def test_ways_to_send_the_key(http, headers, on_get, on_post):
    assert await status(http.get("/graphs", headers=headers)) == on_get
    assert await status(http.post("/graphs/shout", json=["a"], headers=headers)) == on_post


async def test_clients_send_the_key(server):
    url = server[1]
    async with Client(url, KEY) as right, Client(url, "wrong") as wrong:
        assert await right.execute("shout", "a") == "A"
        with pytest.raises(PermissionError, match="API key"):
            await wrong.execute("shout", "a")
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY) as sdk:
        assert (await sdk.models.retrieve("shout")).id == "shout"
        with pytest.raises(openai.AuthenticationError):
            await sdk.with_options(api_key="wrong").models.retrieve("shout")


async def test_openapi_shows_which_routes_need_the_key(http):
    async with http.get("/openapi.json", headers=BASIC) as response:
        document = await response.json()
    assert document["components"]["securitySchemes"]["apiKey"]["scheme"] == "bearer"
    for path, operations in document["paths"].items():
        assert all(("security" in each) == (path not in PROBES) for each in operations.values()), path


async def test_a_whole_app_is_guarded_wherever_it_is_mounted():
    app = aiodag_server.create_app(shout, api_key=KEY)
    app.get("/later")(lambda: "added")
    outer = FastAPI()
    outer.mount("/inner", app)
    async with serving(outer) as (http, _):
        for path, expected in [("/docs", 200), ("/openapi.json", 200), ("/later", 200), ("/healthz/absent", 404)]:
            assert await status(http.get(f"/inner{path}")) == 401
            assert await status(http.get(f"/inner{path}", headers=BASIC)) == expected
        async with http.get("/inner/readyz") as response:
            assert (response.status, "shout" in await response.text()) == (503, False)


async def test_a_request_with_the_key_still_skips_the_framework():
    app = aiodag_server.create_app(shout, api_key=KEY, cors_origins=[ORIGIN])
    async with serving(app) as (http, _):
        app.router.routes.clear()
        assert await status(http.post("/graphs/shout", json=["a"], headers=BEARER)) == 200
        assert await status(http.get("/graphs/shout", headers=BEARER)) == 404


@pytest.mark.parametrize("own_middleware", [False, True])
async def test_cors_answers_preflights_without_the_key_and_lets_a_page_read_a_refusal(own_middleware):
    app = aiodag_server.create_app(shout, api_key=KEY, cors_origins=[] if own_middleware else [ORIGIN])
    if own_middleware:
        app.add_middleware(CORSMiddleware, allow_origins=[ORIGIN], allow_methods=["*"], allow_headers=["*"])
    async with serving(app) as (http, _):
        for method, headers, expected in [("OPTIONS", PREFLIGHT, 200), ("POST", {}, 401), ("POST", BEARER, 200)]:
            for origin in (ORIGIN, "https://other.example"):
                async with http.request(
                    method, "/graphs/shout", json=["a"], headers=headers | {"origin": origin}
                ) as reply:
                    assert reply.headers.get("access-control-allow-origin") == (ORIGIN if origin == ORIGIN else None)
                    assert origin != ORIGIN or reply.status == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"api_key": " "}, "not empty"),
        ({"api_key": f"{KEY}\nsecond line"}, "one line"),
        ({"cors_origins": [f"{ORIGIN}/"]}, "no path"),
        ({"cors_origins": ORIGIN}, "is a list"),
        ({"body_timeout": 0}, "above 0"),
    ],
)
def test_a_bad_setting_is_named_and_the_key_is_not_shown(settings, message):
    with pytest.raises(ValueError, match=message) as raised:
        aiodag_server.create_app(shout, **settings)
    assert KEY not in str(raised.value) + repr(Settings(api_key=KEY))


def test_only_an_address_beyond_loopback_with_no_key_is_warned_of():
    assert all(f"{each} with no API key" in exposure_warning(each, False) for each in ("0.0.0.0", "::", "192.0.2.1"))
    assert not any(exposure_warning(*each) for each in [("127.0.0.2", False), ("::1", False), ("0.0.0.0", True)])


@pytest.fixture
def certificate(tmp_path):
    """Its file, and its key's."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *names], cwd=tmp_path, check=True, capture_output=True)
    return tmp_path / "cert.pem", tmp_path / "key.pem"


def test_unusable_tls_files_are_named(certificate, tmp_path):
    cert, key = certificate
    for command in (
        "pkey -in key.pem -aes128 -passout pass:word -out locked.pem",
        "ecparam -genkey -name prime256v1 -out other.pem",
    ):
        subprocess.run(["openssl", *command.split()], cwd=tmp_path, check=True)
    for files, message in [
        ((None, key), "needs --tls-cert"),
        ((cert, tmp_path), "cannot read --tls-key .*directory"),
        ((cert, None), "its PEM key"),
        ((key, cert), "must be a PEM certificate"),
        ((cert, tmp_path / "locked.pem"), "is encrypted"),
        ((cert, tmp_path / "other.pem"), "is not that of the certificate"),
    ]:
        with pytest.raises(UsageError, match=message):
            tls_context(*files)


@pytest.mark.slow
async def test_the_command_serves_tls_with_a_key_that_it_never_prints(certificate, tmp_path):
    (cert, key), log = certificate, tmp_path / "log"
    trusting = os.environ | {"SSL_CERT_FILE": str(cert), "CURL_CA_BUNDLE": str(cert)}
    with_key = trusting | {"AIODAG_API_KEY": KEY}
    flags = (f"--tls-cert={cert}", f"--tls-key={key}", "--cors-origin=https://first.example", f"--cors-origin={ORIGIN}")
    with serve_command("tests.service.graphs:shout", *flags, log=log, cwd=ROOT, env=with_key) as (_, url):
        context = ssl.create_default_context(cafile=cert)
        async with Client(url, KEY, ssl=context) as client, Client(url, KEY) as distrustful:
            assert await client.execute("shout", "a") == "A"
            with pytest.raises(ConnectionError, match="CERTIFICATE_VERIFY_FAILED"):
                await distrustful.execute("shout", "a")
        async with aiohttp.ClientSession() as http:
            preflight = http.options(f"{url}/graphs/shout", headers=PREFLIGHT | {"origin": ORIGIN}, ssl=context)
            assert await status(preflight) == 200
        line = next(each for each in log.read_text().splitlines() if "curl" in each)
        assert subprocess.run(line, shell=True, capture_output=True, env=with_key).stdout == b'"ONCE UPON A TIME"'
        assert run_command("call", "shout", "a", f"--url={url}", f"--api-key={KEY}", env=trusting).stdout == '"A"\n'
        assert "key is missing" in run_command("call", "shout", "a", f"--url={url}", env=trusting).stderr
    assert KEY not in log.read_text()
