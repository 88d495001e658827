import pytest
from prometheus_client.parser import text_string_to_metric_families

from tfdbg_broker.common import limits
from tfdbg_broker.gateway import websocket
from tfdbg_broker.proto.control import (
    BrokerState,
    ClientState,
    Committed,
    Counters,
    Reply,
    ResumeCommand,
    StopInfo,
)

PAUSED = ClientState("r", "train.py", "stock", "paused", stop=StopInfo("s1", "r", "start", 0))


@pytest.mark.parametrize(
    ("refusal", "status"), [(None, 200), ("invalid", 400), ("stale", 409), ("unavailable", 503)]
)
def test_command_refusal_determines_the_status(gateway, control, refusal, status):
    control.reply = Reply(refusal, "why")
    response = gateway().post("/api/command", json={"type": "resume", "stop": "s1", "runs": 2})
    assert (response.status_code, response.json()["message"]) == (status, "why")
    assert control.commands == [ResumeCommand("s1", runs=2)]


@pytest.mark.parametrize(
    "body",
    [b"", b"\xff", b"[" * 100_000, b'{"type": "fly"}', b'{"type": "step"}', b'{"type": "pause", "x": 1}'],
    ids=lambda body: str(body[:20]),
)
def test_malformed_command_is_not_forwarded(gateway, control, body):
    response = gateway().post("/api/command", content=body)
    assert (response.status_code, response.json()["refusal"]) == (400, "invalid")
    assert control.commands == []


def test_errors_are_json(gateway, monkeypatch):
    monkeypatch.setattr(limits, "RESPONSE_BYTES", 100)
    for path, status in (("nothing", 404), ("data/row?row=-1", 400), ("data/row?row=2&value=1", 413)):
        response = gateway().get(f"/api/{path}")
        assert (response.status_code, list(response.json())) == (status, ["error"])


def test_healthz_needs_no_token_and_lists_down_services(gateway, control):
    assert gateway(authenticated=False).get("/healthz").status_code == 200
    control.state = BrokerState(down=("history",))
    response = gateway(authenticated=False).get("/healthz")
    assert (response.status_code, response.json()["down"]) == (503, ["history"])


@pytest.mark.parametrize(
    ("down", "service", "status"),
    [
        ("history", "history", 503),
        ("history", "ingest", 200),
        ("control", "ingest", 503),
        ("control", "gateway", 200),
        ("history", "histroy", 400),
    ],
)
def test_healthz_checks_a_single_service(gateway, control, down, service, status):
    control.state = BrokerState(down=(down,))
    assert gateway(authenticated=False).get(f"/healthz?service={service}").status_code == status


def test_metrics_expose_counters_and_clients(gateway, control):
    control.state = BrokerState(
        clients=(PAUSED,), counters=Counters(events=7, bytes=9, backlog_bytes=4, stops=1)
    )
    families = text_string_to_metric_families(gateway().get("/metrics").text)
    values = {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    expected = {"events_total": 7, "bytes_total": 9, "backlog_bytes": 4, "stops_total": 1}
    assert {name: values[f"tfdbg_{name}",] for name in expected} == expected
    assert values["tfdbg_clients", "paused"] == 1


def test_progress_updates_are_coalesced(gateway, control):
    with gateway().websocket_connect("/api/live") as socket:
        assert socket.receive_json()["live"] is True
        control.publish_messages(
            *(m for n in range(1, 1001) for m in (Committed("r", n, n), BrokerState(version=n)))
        )
        assert socket.receive_json() == {"type": "committed", "recording": "r", "rows": 1000, "runs": 1000}
        assert socket.receive_json()["version"] == 1000
    assert control.subscribers == []


def test_coalescing_delays_neither_a_stop_nor_a_command_effect(gateway, control, monkeypatch):
    monkeypatch.setattr(websocket, "COALESCE_SECONDS", 3600)
    with gateway().websocket_connect("/api/live") as socket:
        socket.receive_json()
        socket.send_json({"type": "pause"})
        assert [socket.receive_json()["type"] for _ in range(2)] == ["state", "reply"]
        control.publish_messages(BrokerState(version=2), BrokerState(version=3, clients=(PAUSED,)))
        assert socket.receive_json()["clients"][0]["stop"]["id"] == "s1"
        socket.send_text("nonsense")
        assert socket.receive_json()["refusal"] == "invalid"
