"""Puts a time limit on SGLang's own NCCL weight update, in one rank."""

import contextlib
import datetime
import threading
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.managers import io_struct

from tms_integrations._engines.client.protocol import PROBE, Group
from tms_integrations._torch import broadcasts
from tms_integrations.sglang._sender import GIVEN_UP

_POLL_SECONDS = 0.1


def require_success(reply: Any) -> None:
    if not reply.success:
        raise RuntimeError(reply.message)


class Receiver:
    """SGLang would wait half an hour for a dead trainer, and torch would then end the scheduler.

    Here a rank gives the group up at the timeout, or as soon as the trainer or another rank has.
    """

    def __init__(self, updater: Any, group: Group, timeout: float) -> None:
        self.group = group
        self._updater = updater
        self._timeout = timeout
        self._channel: broadcasts.Channel | None = None
        # This also shows that the trainer can be reached, before SGLang tries without our limit.
        self._store = torch.distributed.TCPStore(
            group.address, group.port, timeout=datetime.timedelta(seconds=timeout)
        )

    def join(self, rank_offset: int, backend: str) -> None:
        """NCCL connects at the first broadcast, so the trainer sends the probe at once."""
        request = io_struct.InitWeightsUpdateGroupReqInput(
            master_address=self.group.address,
            master_port=self.group.port,
            rank_offset=rank_offset,
            world_size=self.group.size,
            group_name=self.group.name,
            backend=backend,
        )
        with self._telling_the_others(), broadcasts.without_watchdog():
            require_success(self._updater.init_weights_update_group(request))
        made = broadcasts.group_named(self.group.name)
        probe = torch.zeros(len(PROBE), dtype=torch.uint8)
        if backend == "nccl":
            probe = probe.cuda()
        self._channel = broadcasts.Channel(lambda: made, probe.device, self._timeout)
        with self._watched() as channel:
            channel.broadcast(probe)
            if bytes(probe.tolist()) != PROBE:
                raise RuntimeError("the first broadcast did not bring what the trainer sent")

    def receive(self, request: Any) -> None:
        with self._watched():
            require_success(self._updater.update_weights_from_distributed(request))
            torch.cuda.current_stream().synchronize()  # SGLang has only queued the broadcast.

    def leave(self) -> None:
        if self._channel and self._channel.close_and_wait():
            request = io_struct.DestroyWeightsUpdateGroupReqInput(group_name=self.group.name)
            self._updater.destroy_weights_update_group(request)

    @contextlib.contextmanager
    def _watched(self) -> Iterator[broadcasts.Channel]:
        """Closing the channel aborts the group, and so ends a broadcast that is waiting."""
        channel, over = self._channel, threading.Event()
        if channel is None or channel.closed:
            raise RuntimeError("this rank has given up the trainer's group")

        def watch() -> None:
            with contextlib.suppress(RuntimeError):  # The store has gone with the trainer.
                while not self._store.check([GIVEN_UP]):
                    if over.wait(_POLL_SECONDS):
                        return
            channel.close("the trainer or another rank gave the group up")

        # The timer is a thread of its own, because asking a host that has vanished can block.
        timer = threading.Timer(self._timeout, channel.time_out)
        timer.daemon = True
        timer.start()
        threading.Thread(target=watch, daemon=True).start()
        try:
            with self._telling_the_others():
                yield channel
                channel.require_open()
        finally:
            over.set()
            timer.cancel()

    @contextlib.contextmanager
    def _telling_the_others(self) -> Iterator[None]:
        """Give the group up if the block fails, so that no member waits for this rank."""
        try:
            yield
        except Exception:
            # Once the channel is closed, the others know, or the store may not answer.
            if not (self._channel and self._channel.closed):
                with contextlib.suppress(RuntimeError):
                    self._store.set(GIVEN_UP, "")
            if self._channel:
                self._channel.close()
            raise
