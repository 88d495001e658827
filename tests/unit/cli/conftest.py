import pytest

from tests.support.sample_store import write_sample_store


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    return write_sample_store(tmp_path_factory.mktemp("sample") / "störe with spaces")
