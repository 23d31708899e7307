import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def computing(request):
    """A device on which torch's kernels compute, as they do not over the fake driver."""
    return request.param


@pytest.fixture
def tag(tag, saver):
    """Also resumes the optimizer's tag after the test."""
    yield tag
    if f"{tag}.optimizer" in saver.stats():
        saver.resume(f"{tag}.optimizer")
