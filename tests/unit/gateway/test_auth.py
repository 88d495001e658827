import pytest
from starlette.testclient import WebSocketDenialResponse

from tfdbg_broker.common import limits

PAUSE = {"type": "pause"}


def get_websocket_status(client, path="/api/live", **headers):
    try:
        with client.websocket_connect(f"ws://localhost:6006{path}", headers=headers):
            return 101
    except WebSocketDenialResponse as denial:
        return denial.status_code


@pytest.mark.parametrize("path", ["/", "/index.html", "/api/state", "/api/data/tensors", "/metrics"])
@pytest.mark.parametrize("query", ["", "?token=", "?token=wrong", "?token=sécret"])
def test_request_without_token_gets_401_with_advice(gateway, path, query):
    response = gateway(authenticated=False).get(path + query)
    assert response.status_code == 401
    assert "connection.json" in response.text
    assert "secret" not in response.text
    assert "set-cookie" not in response.headers


def test_commands_and_websockets_require_the_token(gateway, control):
    anonymous = gateway(authenticated=False)
    assert anonymous.post("/api/command", json=PAUSE).status_code == 401
    assert get_websocket_status(anonymous) == 401
    assert control.commands == []


def test_url_token_becomes_a_port_specific_cookie(gateway):
    browser = gateway(authenticated=False)
    response = browser.get("/?token=+secret%0A&run=3")
    assert (response.status_code, response.headers["location"]) == (303, "./?run=3")
    assert response.headers["set-cookie"] == "tfdbg-token-6006=secret; HttpOnly; SameSite=lax"
    assert browser.get("/api/state").status_code == 200
    assert get_websocket_status(browser, origin="http://localhost:6006") == 101


@pytest.mark.parametrize(
    ("host", "settings", "status"),
    [
        ("127.0.0.1:7000", {}, 200),
        ("[::1]:6006", {}, 200),
        ("LOCALHOST", {}, 200),
        ("other.example:6006", {}, 403),
        ("localhost.other.example", {}, 403),
        ("[", {}, 403),
        ("192.0.2.1:6006", {}, 403),
        ("192.0.2.1:6006", {"host": "0.0.0.0"}, 200),
        ("other.example", {"host": "0.0.0.0"}, 403),
        ("lab.example", {"allowed_hosts": (" https://Lab.example:8443/ ",)}, 200),
    ],
)
def test_host_header_must_be_allowed(gateway, host, settings, status):
    client = gateway(**settings)
    assert client.get("/api/state", headers={"host": host}).status_code == status
    assert get_websocket_status(client, host=host) == (101 if status == 200 else status)


@pytest.mark.parametrize("origin", ["http://other.example", "http://localhost:8888", "null", ""])
def test_cross_origin_request_is_rejected_despite_the_token(gateway, control, origin):
    client = gateway()
    assert client.post("/api/command", json=PAUSE, headers={"origin": origin}).status_code == 403
    assert get_websocket_status(client, origin=origin) == 403
    assert control.commands == []


def test_origin_of_a_host_rewriting_proxy_is_accepted(gateway):
    origin = {"origin": "https://lab.example"}
    assert get_websocket_status(gateway(), **origin, **{"x-forwarded-host": "lab.example"}) == 101
    assert get_websocket_status(gateway(allowed_hosts=("lab.example",)), **origin) == 101


def test_path_prefix_is_stripped_when_the_proxy_keeps_it(gateway):
    browser = gateway(authenticated=False, path_prefix="team/debug/")
    assert browser.get("/team/debug?token=secret").headers["location"] == "/team/debug/?token=secret"
    assert browser.get("/team/debug/?token=secret").headers["location"] == "./"
    assert browser.get("/team/debug/api/state").status_code == 200
    assert get_websocket_status(browser, "/team/debug/api/live") == 101


def test_every_response_has_security_headers(gateway):
    for response in (gateway().get("/api/state"), gateway().get("/nothing"), gateway(False).get("/")):
        assert "default-src 'self'" in response.headers["content-security-policy"]
        assert response.headers["x-content-type-options"] == "nosniff"


def test_static_files_reject_path_traversal(gateway):
    assert gateway().get("/%2e%2e/__init__.py").status_code == 404


def test_oversized_request_is_rejected(gateway, control):
    assert gateway().post("/api/command", content=b" " * (limits.REQUEST_BYTES + 1)).status_code == 413
    assert control.commands == []


def test_viewers_above_the_limit_are_rejected_until_one_disconnects(gateway, monkeypatch):
    monkeypatch.setattr(limits, "PAGE_CONNECTIONS", 1)
    client = gateway()
    with client.websocket_connect("/api/live"):
        assert get_websocket_status(client) == 503
    assert get_websocket_status(client) == 101
