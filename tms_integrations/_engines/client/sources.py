"""Says in plain data where an engine's ranks find some tensors. `plugin.adapters.read` reads it."""

from typing import Any

from tms_integrations._engines.client.protocol import Bucket


def in_bucket(bucket: Bucket) -> dict[str, Any]:
    """`bucket` has one handle for each rank."""
    return {
        "entries": [
            [one.name, str(one.dtype).removeprefix("torch."), list(one.shape), one.offset]
            for one in bucket.entries
        ],
        "handles": [
            [field.hex() if isinstance(field, bytes) else field for field in handle]
            for (handle,) in bucket.handles
        ],
    }


def in_file(path: str) -> dict[str, Any]:
    """`path` is that of a safetensors file."""
    return {"file": path}
