import json
import stat

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect as open_socket

from tests.support.broker import TIMEOUT_SECONDS, Broker, wait_until
from tfdbg_broker.common import limits


def create_http_client(url, *, authenticated=True):
    page, _, token = url.partition("?token=")
    headers = {"authorization": f"Bearer {token}"} if authenticated else {}
    return httpx.Client(base_url=page, headers=headers, trust_env=False, timeout=TIMEOUT_SECONDS)


def test_http_commands_control_a_client(broker, paused):
    with create_http_client(broker.url) as http:

        def get_current_stop():
            return http.get("api/state").json()["clients"][0]["stop"]

        rule = {"select": {"by": "op", "texts": ["Log"]}, "pause": True}
        assert http.post("api/command", json={"type": "add_rules", "rules": [rule]}).status_code == 200
        resume = {"type": "resume", "stop": get_current_stop()["id"]}
        assert [http.post("api/command", json=resume).status_code for _ in range(2)] == [200, 409]
        stop = wait_until(get_current_stop, "the breakpoint")
        assert (stop["reason"], stop["run"], stop["tensor"]) == ("breakpoint", 0, "log:0")

        refused = http.post("api/command", json={"type": "add_condition", "condition": "max>"})
        assert (refused.status_code, refused.json()["refusal"]) == (400, "invalid")
        assert http.get("healthz").json() == {"status": "ok", "down": []}
        families = text_string_to_metric_families(http.get("metrics").text)
        values = {
            (sample.name, *sample.labels.values()): sample.value
            for family in families
            for sample in family.samples
        }
        expected = {"entries_total": 1, "bytes_total": 8, "stops_total": 2, "backlog_bytes": 0, "viewers": 1}
        assert {name: values[f"tfdbg_{name}",] for name in expected} == expected
        assert values["tfdbg_clients", "paused"] == 1


def test_real_server_enforces_auth_and_limits_under_a_path_prefix(tmp_path):
    with (
        Broker(tmp_path, "--path-prefix", "team/debug") as broker,
        create_http_client(broker.url, authenticated=False) as http,
    ):
        assert "/team/debug/?token=" in broker.url
        assert stat.S_IMODE((broker.store / "connection.json").stat().st_mode) == 0o600
        assert [http.get(path).status_code for path in ("", "api/state", "healthz")] == [401, 401, 200]
        page = http.get(broker.url, follow_redirects=True)
        assert (page.url.query, "<script" in page.text) == (b"", True)
        assert http.get("api/state").json()["live"] is True
        assert http.get("api/state", headers={"host": "other.example"}).status_code == 403
        assert http.post("api/command", headers={"origin": "http://other.example"}).status_code == 403
        assert http.post("api/command", content=bytes(limits.REQUEST_BYTES + 1)).status_code == 413

        address = broker.url.replace("http", "ws", 1).replace("?", "api/live?")
        with pytest.raises(InvalidStatus, match="403"):
            open_socket(address, origin="http://other.example", proxy=None)
        with open_socket(address, proxy=None) as socket:
            assert json.loads(socket.recv(TIMEOUT_SECONDS))["type"] == "state"
            with pytest.raises(ConnectionClosedError):
                socket.send(" " * (limits.REQUEST_BYTES + 1))
                list(socket)
        assert broker.connect().clients == ()
    assert broker.url.partition("=")[2] not in broker.output.replace(broker.url, "")
    assert "ERROR" not in broker.output
