"""The messages with which control initializes a restarted ingest."""

from tfdbg_broker.control.router import ControlRouter
from tfdbg_broker.proto.bus import ClientRestore, IngestStatus, PolicyUpdate
from tfdbg_broker.proto.control import ClientState, Counters, Policy, ResumeTarget

POLICY = Policy(conditions=("nan",))
CLIENT = ClientState("recording", "train.py", "torch", "running", goal=ResumeTarget(run=7))


def build_status(policy_id, clients=()):
    return IngestStatus(policy_id, clients, (), (), None, Counters())


def test_client_restore_is_repeated_until_ingest_reports_a_policy():
    messages = []
    router = ControlRouter(POLICY, lambda message, peer: messages.append(message), lambda policy: None)
    router.receive(build_status(""), b"first")
    policy_id = messages[0].id
    router.receive(build_status(policy_id, (CLIENT,)), b"first")

    messages.clear()
    for _ in range(2):
        router.receive(build_status(""), b"second")
    assert messages == [PolicyUpdate(policy_id, POLICY), ClientRestore((CLIENT,))] * 2

    messages.clear()
    router.receive(build_status(policy_id, (CLIENT,)), b"second")
    assert (messages, router.state.clients) == ([], (CLIENT,))
