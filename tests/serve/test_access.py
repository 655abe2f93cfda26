"""Which addresses, hosts and web pages are let in."""

import contextlib
import http.client
import json
from types import SimpleNamespace

import pytest

from specformer_jax import Sampling, SpecformerError
from specformer_jax.serve.access import Access, parse_origins
from specformer_jax.serve.metrics import Metrics
from tests.support.server import running

APP = "https://app.example"


@pytest.fixture(scope="module")
def ask(offline):
    """The reply of a server with that access. Its engine never runs."""
    thread = SimpleNamespace(
        engine=offline,
        defaults=Sampling(),
        batch_size=1,
        max_length=9,
        metrics=Metrics(offline),
        running=contextlib.nullcontext,
        check_room=lambda count: None,
    )
    with contextlib.ExitStack() as stack:
        servers = {}

        def ask(access, method="POST", **headers):
            if access not in servers:
                servers[access] = stack.enter_context(running(thread, access))
            address = servers[access].url.removeprefix("http://")
            with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as client:
                headers = {name.replace("_", "-"): value for name, value in headers.items()}
                client.request(method, "/tokenize", '{"prompt": "a"}', headers)
                reply = client.getresponse()
                return SimpleNamespace(
                    status=reply.status, headers=reply.headers, body=reply.read()
                )

        yield ask


@pytest.mark.parametrize("origin", [APP, "null", "http://localhost:3000", "http://127.0.0.1"])
def test_a_foreign_page_is_refused_with_or_without_a_key(ask, origin):
    for reply in (
        ask(Access(), origin=origin),
        ask(Access("k"), origin=origin, authorization="Bearer k"),
    ):
        assert (reply.status, json.loads(reply.body)["error"]["code"]) == (
            403,
            "origin_not_allowed",
        )
        assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 200) for host in ("LocalHost:1", "127.0.0.1", "[::1]:8000", "a.localhost")),
        *((host, 403) for host in ("a.example", "localhost.a.example", "127.0.0.1.a.example:80")),
    ],
)
def test_a_foreign_host_needs_a_key_or_a_proxy(ask, host, status):
    assert ask(Access(), host=host, origin=f"http://{host.lower()}").status == status
    assert ask(Access("k"), host=host, authorization="Bearer k").status == 200
    assert ask(Access(no_auth=True), host=host).status == 200


def test_an_allowed_page_gets_cors_headers_even_with_a_refusal(ask):
    access = Access("k", allowed_origins=(APP,))
    asked = {
        "access_control_request_method": "POST",
        "access_control_request_headers": "authorization",
    }
    replies = [
        ask(access, "OPTIONS", origin=APP, **asked),
        ask(access, origin=APP, authorization="Bearer k"),
        ask(access, origin=APP),
    ]
    assert [reply.status for reply in replies] == [200, 200, 401]
    assert {reply.headers["access-control-allow-origin"] for reply in replies} == {APP}
    assert ask(access, "OPTIONS", origin=f"{APP}.other.example", **asked).status == 403


def test_origins_are_read_as_a_browser_writes_them():
    typed = "HTTPS://App.example:443/, http://localhost:3000 *,"
    assert parse_origins(typed) == (APP, "http://localhost:3000", "*")
    for mistake in ("localhost:3000", f"{APP}/chat", "https://*.example"):
        with pytest.raises(SpecformerError, match="a scheme and a host"):
            parse_origins(mistake)


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1"])
def test_only_loopback_may_go_without_a_key_or_a_proxy(address):
    for access in (Access("k"), Access(no_auth=True)):
        access.check_address(address)
    with pytest.raises(SpecformerError, match=r"--api-key, or --no-auth"):
        Access().check_address(address)
