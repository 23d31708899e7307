"""What the client and the plugin tell each other about a push."""

import base64
import json
from typing import Any

# Each is a key for SGLang's set_internal_state.
BEGIN_PUSH = "tms_begin_push"
ABANDON_PUSH = "tms_abandon_push"
COMMIT_PUSH = "tms_commit_push"  # Its value is the new version of the weights.
ALL = (BEGIN_PUSH, ABANDON_PUSH, COMMIT_PUSH)


def encode_reports(reports: list[dict[str, Any]]) -> str:
    """The ranks' reports on their weights, as the message of the reply that ends a push."""
    return base64.b64encode(json.dumps(reports).encode()).decode()


def decode_reports(message: str) -> list[dict[str, Any]]:
    """SGLang joins the messages of data-parallel replicas with a bar."""
    parts = (base64.b64decode(part, validate=True) for part in message.split(" | "))
    return [report for part in parts for report in json.loads(part)]
