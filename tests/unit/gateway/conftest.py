import asyncio

import pytest
from starlette.testclient import TestClient

from tests.support.sample_store import write_sample_store
from tfdbg_broker.common.settings import Settings
from tfdbg_broker.gateway.app import create_app
from tfdbg_broker.proto.control import BrokerState, Reply
from tfdbg_broker.store import open_store


class ScriptedControl:
    """A fake control service. The test sets its replies and the messages that it publishes."""

    def __init__(self):
        self.state = BrokerState()
        self.commands = []
        self.reply = Reply()
        self.subscribers = []

    async def send_command(self, command):
        self.commands.append(command)
        self._deliver_messages([BrokerState(version=self.state.version + 1)])
        return self.reply

    def subscribe(self, subscriber):
        self._loop = asyncio.get_running_loop()
        self.subscribers.append(subscriber)
        return lambda: self.subscribers.remove(subscriber)

    def publish_messages(self, *messages):
        self._loop.call_soon_threadsafe(self._deliver_messages, messages)

    def _deliver_messages(self, messages):
        for message in messages:
            if isinstance(message, BrokerState):
                self.state = message
            for subscriber in self.subscribers:
                subscriber(message)


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    return open_store(write_sample_store(tmp_path_factory.mktemp("sample") / "store"))


@pytest.fixture
def control():
    return ScriptedControl()


@pytest.fixture
def gateway(sample, control):
    """Return a client factory for a gateway whose token is "secret". An `authenticated` one sends it."""

    def create_client(authenticated=True, **settings):
        app = create_app(Settings(token="secret", **settings), sample, control)
        headers = {"host": "localhost:6006"} | ({"authorization": "Bearer secret"} if authenticated else {})
        return TestClient(app, "http://localhost:6006", headers=headers, follow_redirects=False)

    return create_client
