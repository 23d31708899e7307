import pytest

from tests.engines.models import write_llama


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("model"), seed=1)


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("other-model"), seed=2)
