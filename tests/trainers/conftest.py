from tests.offload.conftest import computing  # noqa: F401
