import pytest

from tests.support.broker import Broker


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    """Run a broker that records every value. Each test reads the latest recording."""
    with Broker(tmp_path_factory.mktemp("values"), "--record") as running_broker:
        yield running_broker


@pytest.fixture(scope="session")
def health_broker(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("health"), "--health") as running_broker:
        yield running_broker
