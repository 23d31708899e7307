"""The API of torch_memory_saver 0.0.6 to 0.0.10, served by tms-integrations."""

from . import _home  # noqa: F401 - has to come before anything imports tms_integrations
from .entrypoint import TorchMemorySaver, watch_torch_early
from .hooks.mode_preload import configure_subprocess
from .utils import change_env, get_binary_path

__all__ = [
    "TorchMemorySaver",
    "change_env",
    "configure_subprocess",
    "get_binary_path",
    "torch_memory_saver",
]

torch_memory_saver = TorchMemorySaver()
watch_torch_early()
