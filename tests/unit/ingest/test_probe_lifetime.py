"""How long ingest retains the state of probes, and when it pauses them before their first run."""

import gc
import weakref

import pytest

from tests.unit.ingest.client_model import ManualAckSink
from tfdbg_broker.ingest.clients.registry import ClientRegistry
from tfdbg_broker.ingest.peer_process import Peer
from tfdbg_broker.ingest.session_resolver import SessionResolver
from tfdbg_broker.proto.events import GraphPart, Node, Position, Process, RecordingOpened, ResumableRecording

ENDED_PROCESS = Process(2**22 + 1, 0.0)  # above the largest pid


@pytest.mark.parametrize(
    ("outcome", "process"), [("finished", None), ("failed", None), ("gone", ENDED_PROCESS)]
)
def test_resolver_frees_ended_probes(outcome, process):
    sink = ManualAckSink()
    resolver = SessionResolver(ClientRegistry(sink, lambda urgent: None))
    clients = weakref.WeakSet()
    for index in range(500):
        client = resolver.probes.resolve_probe(
            Peer("localhost", 1, process), RecordingOpened("p", "torch", 0, "", str(index))
        ).client
        client.register_graph(GraphPart("g", [Node("x", "Fill", outputs=("float32",))]))
        client.close(outcome)
        clients.add(client)
        sink.acknowledge_next()
        resolver.close_ended_sessions()
    gc.collect()
    assert len(clients) <= 101  # those that the state lists
    assert [session for session in clients if session.tensors] == [client]


@pytest.mark.parametrize(("run_count", "expected"), [(0, "start"), (3, None)])
def test_restored_session_pauses_at_start_only_without_runs(run_count, expected):
    resumable = ResumableRecording("r", RecordingOpened("p", "stock", 0), Position(), run_count, 0, [], [])
    client = ClientRegistry(ManualAckSink(), lambda urgent: None).restore_session(resumable, None)
    assert client.stop_controller.plan.get_stop_reason_before_run(run_count) == expected


@pytest.mark.parametrize("has_restarted", [False, True])
@pytest.mark.parametrize(
    ("outcome", "expected"), [("finished", "finished"), ("failed", "failed"), ("gone", None)]
)
def test_reconnection_reopens_only_a_recording_that_the_probe_did_not_close(outcome, expected, has_restarted):
    resolver = SessionResolver(ClientRegistry(ManualAckSink(), lambda urgent: None))
    peer, opened = Peer("localhost", 1, None), RecordingOpened("p", "torch", 0, "", "identity")
    if has_restarted:
        resolver.restore_sessions([ResumableRecording("r", opened, Position(), 1, 0, [], [], outcome)], ())
    else:
        resolver.probes.resolve_probe(peer, opened).client.close(outcome)
    assert resolver.probes.resolve_probe(peer, opened).client.outcome == expected
