"""`offload()`: pausing a trainer that was built without regions.

`TrainerState` is the internal API, for `rlhf` and `trainers`. `state_of` gets it from what
`offload()` returned.
"""

from tms_integrations._offload.handle import Offloaded, offload, state_of
from tms_integrations._offload.state import TrainerState

__all__ = ["Offloaded", "TrainerState", "offload", "state_of"]
