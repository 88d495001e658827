import contextlib
import sys

import pytest

from tests.support.broker import Broker
from tests.support.clients import TF1_PYTHON, ForkServer


@pytest.fixture(scope="session", params=["tensorflow2", "tensorflow1"])
def python(request):
    if request.param == "tensorflow2":
        return sys.executable
    if not TF1_PYTHON.exists():
        pytest.skip("`make setup` found no Python 3.7, which TensorFlow 1.15 needs")
    return TF1_PYTHON


@pytest.fixture(scope="session")
def fork_server(python):
    with ForkServer(python) as server:
        yield server


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def up(tmp_path, cleanup):
    """Return a function that starts a broker with the given options."""
    return lambda *options, **settings: cleanup.enter_context(Broker(tmp_path, *options, **settings))


@pytest.fixture
def launch(tmp_path, cleanup, fork_server):
    """Return a function that starts a stock client, whose source follows SESSION_PRELUDE."""

    def start_client(broker, source, *arguments, **options):
        return cleanup.enter_context(
            fork_server.start(tmp_path, source, broker.address, *arguments, **options)
        )

    return start_client
