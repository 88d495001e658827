import pytest

from tests.support.broker import Broker


@pytest.fixture(scope="package")
def broker(tmp_path_factory):
    """Yield a broker that records every value. Each test reads the latest recording."""
    with Broker(tmp_path_factory.mktemp("values"), "--record") as started:
        yield started


@pytest.fixture(scope="package")
def health_broker(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("health"), "--health") as started:
        yield started


@pytest.fixture(scope="package")
def pausing_broker(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("pausing")) as started:
        yield started


@pytest.fixture
def broker_and_debugger(pausing_broker):
    """Yield a broker that pauses each new client and watches nothing, and a debugger for it."""
    with pausing_broker.connect() as debugger:
        yield pausing_broker, debugger
        debugger.clear()
        for condition in debugger.conditions:
            debugger.clear_condition(condition)
