"""A Ray of this process's own, on loopback, that reports nothing to anyone."""

import contextlib
import functools
import os
import tempfile

import pytest

from tests.conftest import ROOT, python_environment


@functools.cache
def _home():
    """Ray saves a token there when it first starts in a process, and needs it at later starts."""
    return tempfile.TemporaryDirectory()


@contextlib.contextmanager
def running(num_gpus=0):
    """Its workers, and this process, can import the tests and the examples."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        # Without these, Ray finds its address through a public one, and reports usage.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")
        patch.setenv("RAY_JEMALLOC_LIB_PATH", "")  # it cannot load beside the fake driver
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        patch.setenv("HOME", _home().name)
        paths = [python_environment()["PYTHONPATH"], str(ROOT / "examples")]
        patch.setenv("PYTHONPATH", os.pathsep.join(paths))
        patch.syspath_prepend(paths[1])
        ray = pytest.importorskip("ray")
        # The API server asks cloud metadata services where it runs, even with reporting off.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *args, **kwargs: None)
        ray.init(
            address="local",
            num_cpus=2,
            num_gpus=num_gpus,
            include_dashboard=False,
            object_store_memory=80 << 20,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
        try:
            yield ray
        finally:
            ray.shutdown()
