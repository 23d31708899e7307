"""What the client and the plugin tell each other.

A command travels as a key of SGLang's set_internal_state. That is the one request that reaches
every rank of every replica on every release, and it admits only numbers as values.
"""

import base64
import json
from collections.abc import Mapping
from typing import Any

_PREFIX = "tms-integrations: "

# Beside "weights" in a release, this tag keeps them even without --enable-weights-cpu-backup.
KEEP_PARAMETERS = "keep_parameters"


def encode(name: str, /, **arguments: Any) -> dict[str, int]:
    """`name` is a method of `_rollout.Commands`."""
    return {_PREFIX + json.dumps([name, arguments]): 1}


def is_command(values: Mapping[str, Any]) -> bool:
    return len(values) == 1 and next(iter(values)).startswith(_PREFIX)


def decode(values: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    (key,) = values
    name, arguments = json.loads(key.removeprefix(_PREFIX))
    return name, arguments


def encode_reports(reports: list[dict[str, Any]]) -> str:
    """The ranks' reports on their weights, as the message of the reply that ends a push."""
    return base64.b64encode(json.dumps(reports).encode()).decode()


def decode_reports(message: str) -> list[dict[str, Any]]:
    """SGLang joins the messages of data-parallel replicas with a bar."""
    parts = (base64.b64decode(part, validate=True) for part in message.split(" | "))
    return [report for part in parts for report in json.loads(part)]
