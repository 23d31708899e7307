"""The ways in which weights travel to an engine. Each implements `base.Transport`."""

from tms_integrations.rlhf._transports.adapters import AdapterByDisk, AdapterByIpc
from tms_integrations.rlhf._transports.base import Transport
from tms_integrations.rlhf._transports.disk import DiskTransport
from tms_integrations.rlhf._transports.ipc import IpcTransport
from tms_integrations.rlhf._transports.nccl import NcclTransport

# In the order in which "auto" tries them.
TRANSPORTS: dict[str, type[Transport]] = {
    "ipc": IpcTransport,
    "nccl": NcclTransport,
    "disk": DiskTransport,
}
# The engines' NCCL updates write only to their weights, so they cannot take an adapter.
ADAPTER_TRANSPORTS: dict[str, type[Transport]] = {"ipc": AdapterByIpc, "disk": AdapterByDisk}
