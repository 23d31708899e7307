"""The ways in which weights travel to an engine. Each implements `base.Transport`."""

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
