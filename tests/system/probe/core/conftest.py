import pytest

from tests.support.broker import Broker


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    """Start a broker that records health. Each test reads the latest recording."""
    with Broker(tmp_path_factory.mktemp("recorder"), "--health") as broker:
        yield broker
