import pytest

from tests.contract.remote import Remote


@pytest.fixture
def start_remote():
    """Starts processes that are killed after the test."""
    started = []

    def start(*arguments, **names):
        started.append(Remote(*arguments, **names))
        return started[-1]

    yield start
    for one in started:
        one.kill()


@pytest.fixture
def remote(start_remote):
    return start_remote()
