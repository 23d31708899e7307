"""The calls that drive vLLM, whether it is in this process or behind a server."""

import base64
import contextlib
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from tms_integrations._base.log import logger
from tms_integrations._engines.client.protocol import (
    Adapter,
    Bucket,
    EngineError,
    Entry,
    Group,
    Outcome,
    Status,
    Tag,
    Traits,
    WeightsStatus,
)
from tms_integrations._engines.wording import some_of
from tms_integrations.vllm._client.setup import NEEDS_PLUGIN, Setup
from tms_integrations.vllm._core import ANSWER, SET_ADAPTER, unused_layers
from tms_integrations.vllm._executor import RELEASE_CACHE
from tms_integrations.vllm._releases import Features

T = TypeVar("T")

_COMMAND = "memory_saver_command"


class BaseClient(ABC):
    """The order of calls, which is the same in this process and over HTTP.

    vLLM admits requests as soon as all its memory is back. So the KV cache stays released until
    `serve`, and the client remembers what is asleep, so that no earlier wake restores it all.
    """

    _setup = Setup(version=None, ranks=1)  # until `describe`
    _features = Features.of(None)
    _has_plugin = False
    _perhaps_asleep = False  # without the plugin, a pause looks the same as a sleep
    _weights_asleep = False
    _cache_asleep = False
    _weights_shared = False
    _sleep_failed = False
    _update_unfinished = False
    _joined = False

    @abstractmethod
    def _read_setup(self) -> Setup: ...

    @abstractmethod
    def _is_sleeping(self) -> bool: ...

    @abstractmethod
    def drain(self, abort: bool) -> None: ...

    @abstractmethod
    def _sleep(self, level: int) -> None: ...

    @abstractmethod
    def _wake(self, tags: list[str]) -> bool:
        """No tags means all. A release that `reports_wake` tells whether it now admits requests."""

    @abstractmethod
    def _call(self, operation: str, **fields: Any) -> None: ...

    @abstractmethod
    def _call_workers(self, method: str, read: Callable[[list[Any]], T], **kwargs: Any) -> T: ...

    @abstractmethod
    def _label_weights(self, label: str) -> None: ...

    @abstractmethod
    def _reset_caches(self) -> bool: ...

    @abstractmethod
    def _release_cache(self) -> None: ...

    def _encode(self, handles: list[dict[str, Any]]) -> dict[str, Any]:
        return {"ipc_handles_pickled": base64.b64encode(pickle.dumps(handles)).decode()}

    def _workers_have_plugin(self) -> bool:
        # Calling a method that the workers lack would put vLLM's executor out of step with them.
        return self._call_workers("__dir__", lambda names: all(_COMMAND in one for one in names))

    def _command(self, name: str, **arguments: Any) -> None:
        if self._has_plugin:
            self._call_workers(_COMMAND, len, name=name, **arguments)

    def reports(self) -> list[dict[str, Any]]:
        """The plugin's report for each worker. The list is empty if the plugin is off."""
        return self._call_workers("memory_saver_stats", list) if self._workers_have_plugin() else []

    def status(self) -> Status:
        admitting = not self._is_sleeping()
        if not self._has_plugin:
            self._update_unfinished = not admitting
            self._perhaps_asleep = not admitting and self._setup.sleep_mode
            return Status(admitting)

        def read(states: list[Any]) -> Status:
            released = frozenset(tag for state in states for tag in state["released"])
            weights = WeightsStatus.of([state["weights"] for state in states])
            return Status(admitting, released, weights, sum(one["size_bytes"] for one in states))

        status = self._call_workers(_COMMAND, read, name="status")
        self._weights_asleep = "weights" in status.released
        self._cache_asleep = "kv_cache" in status.released
        self._weights_shared = bool(status.weights and status.weights.shared)
        self._sleep_failed = False
        return status

    def describe(self) -> Traits:
        setup = self._read_setup()

        def with_workers(states: list[Any]) -> Setup:
            gpus = tuple(state["gpu"] for state in states)
            lora = tuple(state["lora"] for state in states if state.get("lora"))
            first = states[0]["index"]
            return setup._replace(ranks=len(gpus), first_rank=first, gpus=gpus, lora=lora)

        self._has_plugin = self._workers_have_plugin()
        if self._has_plugin:
            setup = self._call_workers(_COMMAND, with_workers, name="status")
        self._setup, self._features = setup, Features.of(setup.version)
        return setup.traits()

    def release(self, tags: Collection[Tag], keep_weights: bool) -> None:
        if "weights" in tags:
            self._check_can_sleep()
            if not keep_weights:
                self._command("expect_push")
            self._weights_asleep = self._cache_asleep = self._sleep_failed = True
            self._sleep(1 if keep_weights else 2)
            self._sleep_failed = self._perhaps_asleep = False
            return
        if "kv_cache" in tags and not (self._cache_asleep or self._perhaps_asleep):
            if self._features.releases_cache_alone:
                self._release_cache()
                self._cache_asleep = True
            elif self._weights_shared:
                self._drop_stale_caches()
                self._cache_asleep = True
                self._call_workers(RELEASE_CACHE, len)
            else:
                self.release(["weights"], keep_weights=True)
                self.resume(["weights"])
        if "cuda_graph" not in tags or self._weights_asleep:
            return
        if self._has_plugin and self._cache_asleep:
            self._command("release_graphs")
        else:
            others = "'kv_cache' or 'weights'" if self._has_plugin else "'weights'"
            logger.warning("vLLM releases 'cuda_graph' only together with %s", others)

    def _check_can_sleep(self) -> None:
        half_awake = self._cache_asleep and not self._weights_asleep
        if half_awake and not (self._features.releases_cache_alone or self._has_plugin):
            raise EngineError(
                f"vLLM {self._setup.version} cannot release its weights while its KV cache is "
                f"released. Resume it first, or use the plugin. {NEEDS_PLUGIN}"
            )

    def resume(self, tags: Collection[Tag]) -> None:
        if self._perhaps_asleep and "weights" in tags:
            self.release(["weights"], keep_weights=True)  # Waking a paused engine would start it.
        if "weights" not in tags or not self._weights_asleep:
            return
        if self._sleep_failed:
            # A worker may have gone to sleep while the engine believes that none did.
            self._call_workers("wake_up", len)
            self._sleep_failed = False
        admitting = self._wake(["weights"])
        self._weights_asleep = False
        if admitting if self._features.reports_wake else not self._is_sleeping():
            self._cache_asleep = False
            self.drain(abort=True)

    def serve(self) -> None:
        if self._sleep_failed:
            self.resume(["weights"])
        self._wake([])
        self._weights_asleep = self._cache_asleep = self._perhaps_asleep = False

    def begin_update(self) -> None:
        if self._has_plugin:
            self._command("begin_push")
        elif self._update_unfinished or self._session_is_open():
            self.cancel_update()
        self._update_unfinished = True
        if not self._joined:
            # This ends packed mode, in which a worker first copies each bucket to its own memory.
            self._call("init_weight_transfer_engine", init_info={})
        self._call("start_weight_update")

    def _session_is_open(self) -> bool:
        """For workers without the plugin. Over HTTP, each answer comes as text."""
        return self._call_workers(
            "__getattr__", lambda flags: "True" in map(str, flags), attr="_weight_update_active"
        )

    def try_bucket(self, bucket: Bucket) -> None:
        self._call_workers(_COMMAND, len, name="try_bucket", update_info=self._handed_out(bucket))

    def load(self, bucket: Bucket) -> None:
        self._call("update_weights", update_info=self._handed_out(bucket))

    def _handed_out(self, bucket: Bucket) -> dict[str, Any] | list[dict[str, Any]]:
        """The bucket as vLLM's `update_info`. Each worker takes the item at its own number."""
        from tms_integrations._torch.ipc import rebuild_args

        infos = []
        for rank, handles in enumerate(bucket.handles):
            # A worker looks its own GPU up and puts in its own device number. It reads across
            # GPUs if the bucket lies on another.
            gpus = self._setup.gpus[rank : rank + 1] or bucket.host_gpus
            by_gpu = [
                dict.fromkeys(gpus, rebuild_args(handle, e.dtype, e.shape, e.offset, 0))
                for e, handle in zip(bucket.entries, handles, strict=True)
            ]
            infos.append(_listed(bucket.entries) | self._encode(by_gpu))
        return [*[{}] * self._setup.first_rank, *infos] if len(infos) > 1 else infos[0]

    def join(self, group: Group) -> None:
        init_info = {
            "master_address": group.address,
            "master_port": group.port,
            "rank_offset": 1 - self._setup.first_rank,
            "world_size": group.size,
        }
        if self._has_plugin:
            init_info["memory_saver_group"] = group.name
        self._call("init_weight_transfer_engine", init_info=init_info)
        self._joined = True

    def receive(self, group: Group, entries: Sequence[Entry]) -> None:
        self._call("update_weights", update_info=_listed(entries))

    def end_update(self) -> Outcome | None:
        self._call("finish_weight_update")
        self._update_unfinished = False
        self._drop_stale_caches()
        return self._outcome()

    def reload(self, folder: str) -> Outcome | None:
        self._command("begin_push")
        self._call_workers("reload_weights", len, weights_path=folder)
        self._drop_stale_caches()
        return self._outcome()

    def set_adapter(self, adapter: Adapter | None) -> None:
        unused = self._call_workers(
            SET_ADAPTER,
            unused_layers,
            adapter=adapter and vars(adapter),
            first_rank=self._setup.first_rank,
        )
        if unused:
            raise EngineError(f"vLLM cannot adapt these layers: {some_of(sorted(unused))}")
        self._drop_stale_caches()

    def ask_ranks(self, question: dict[str, Any]) -> list[Any]:
        return self._call_workers(
            ANSWER,
            lambda replies: [one["answer"] for one in replies],
            question=question,
            first_rank=self._setup.first_rank,
        )

    def commit(self, version: int) -> None:
        if self._features.labels_weights:
            self._label_weights(str(version))
        self._command("commit_push", version=version)

    def cancel_update(self) -> None:
        self._command("abandon_push")
        if self._has_plugin:
            return
        # Only a finish makes vLLM forget its half-loaded layers. It needs an open session, which a
        # failed load has closed, and it may refuse an update that is not whole.
        with contextlib.suppress(Exception):
            if not self._session_is_open():
                self._call("start_weight_update")
            self._call("finish_weight_update")

    def _outcome(self) -> Outcome | None:
        if not self._has_plugin:
            return None
        return self._call_workers(
            _COMMAND, lambda states: Outcome.of([one["weights"] for one in states]), name="status"
        )

    def _drop_stale_caches(self) -> None:
        # Releasing the KV cache has dropped them already.
        if not self._cache_asleep and not self._reset_caches():
            raise EngineError("vLLM could not drop its prefix cache: requests still hold blocks")


def _listed(entries: Sequence[Entry]) -> dict[str, Any]:
    return {
        "names": [entry.name for entry in entries],
        "dtype_names": [str(entry.dtype).removeprefix("torch.") for entry in entries],
        "shapes": [list(entry.shape) for entry in entries],
    }
