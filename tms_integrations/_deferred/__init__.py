"""Deferred placement: hold a model that is meant for the GPU without starting CUDA.

A deferred tensor is a real CPU tensor whose storage carries a `Place` (places.py). Inside the
`with` block a torch function mode makes such tensors behave as CUDA tensors (emulation.py). When
the block ends, their class takes that job over (tensors.py) until they are moved (held.py).
"""

from tms_integrations._deferred.held import Held, deferred

__all__ = ["Held", "deferred"]
