"""Lets an engine sleep when it is idle, wake for a request, and take turns with its neighbours.

One `Idler` decides for all ranks of a replica. It lives in the process that schedules requests,
imports no torch and makes no CUDA call. The plugin does what it says:

    idler = Idler("SGLang my-model", "dp0", logger)
    idler.start([(gpu, 0.9)])                 # before the engine looks at the free memory
    idler.ready([memory.footprint()])         # once its graphs are captured
    while True:
        serve(request for request in receive() if not idler.hold(request))
        match idler.poll(busy=has_requests()):
            case Admit(requests): serve(requests)
            case Refuse(requests, cause): answer_with_503(requests, cause)
            case Step() as step: idler.done(failure_of(step), [memory.footprint()])
"""

from tms_integrations import settings
from tms_integrations._engines.plugin.idle.footprint import Footprint
from tms_integrations._engines.plugin.idle.idler import POLL_SECONDS, Idler, Step
from tms_integrations._engines.plugin.idle.requests import Admit, Refuse
from tms_integrations._neighbours import Depth

__all__ = ["POLL_SECONDS", "Admit", "Depth", "Footprint", "Idler", "Refuse", "Step", "is_on"]


def is_on() -> bool:
    """Whether the user wants engines to idle. Raises ValueError for a mistyped time."""
    return settings.IDLE_SLEEP.get() is not None
