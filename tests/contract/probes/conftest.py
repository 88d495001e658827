import pytest

from tests.support.broker import Broker


@pytest.fixture(scope="module")
def values_broker(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("values"), "--record") as broker:
        yield broker


@pytest.fixture(scope="module")
def health_broker(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("health"), "--health") as broker:
        yield broker


@pytest.fixture(scope="module")
def pausing_broker(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("pausing")) as broker:
        yield broker
