"""An engine inside a Ray actor. Ray is imported only once a handle is seen."""

import functools
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tms_integrations._engines.client.cancelling import cancellable
from tms_integrations._engines.client.protocol import Client, EngineError, NoAnswerError
from tms_integrations.rlhf._connect import engine_client


class EngineActor:
    """Holds the `sgl.Engine` or `vllm.LLM` that `make_engine(*args, **kwargs)` returns.

    Make it an actor with `ray.remote(EngineActor)`, and give the handle to `Rollout`.
    A subclass can add methods that use `self.engine`.

    Args:
        make_engine: Starts the engine, inside the actor. Ray raises its errors at the first call.
        *args: Passed to `make_engine`.
        **kwargs: Passed to `make_engine`.
    """

    def __init__(self, make_engine: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.engine = make_engine(*args, **kwargs)
        self._client: Client | None = None

    def _connect(self, timeout: float) -> str:
        self._client = engine_client(self.engine, timeout)
        return _host_identity()

    def _forward(self, method: str, *args: Any) -> Any:
        if self._client is None:
            raise EngineError("the actor was restarted with a new engine: make a new Rollout")
        return getattr(self._client, method)(*args)


class ActorClient:
    """Has the methods of `Client`, and runs each in the actor."""

    def __init__(self, actor: Any, timeout: float) -> None:
        if not hasattr(actor, "_forward"):
            raise TypeError(f"{actor} is not an EngineActor or a subclass of it")
        self._actor = actor
        self._timeout = timeout

    def connect(self) -> bool:
        """Waits for the engine to start, and returns whether it runs on this host."""
        return bool(self._wait(self._actor._connect.remote(self._timeout)) == _host_identity())

    def own_address(self) -> str:
        """The address under which the cluster knows this host."""
        import ray

        return str(ray.util.get_node_ip_address())

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_"):
            raise AttributeError(method)
        return functools.partial(self._call, method)

    def _call(self, method: str, *args: Any) -> Any:
        with cancellable():
            return self._wait(self._actor._forward.remote(method, *args))

    def _wait(self, result: Any) -> Any:
        import ray

        try:
            return ray.get(result, timeout=self._timeout)
        except ray.exceptions.RayTaskError as error:
            raise EngineError(str(error.cause)) from error
        except ray.exceptions.GetTimeoutError:
            raise NoAnswerError(
                f"the actor gave no answer within the timeout of {self._timeout:g} s"
            ) from None


def is_actor(engine: object) -> bool:
    ray = sys.modules.get("ray")
    return ray is not None and isinstance(engine, ray.actor.ActorHandle)


def _host_identity() -> str:
    # Containers on one host share its boot id, but not the /dev/shm that CUDA IPC needs.
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{socket.gethostname()} {boot.read_text() if boot.exists() else ''}"
