"""Drives a `vllm.LLM` or a vLLM server for `rlhf`."""

from __future__ import annotations

import base64
import contextlib
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from tms_integrations._base.log import logger
from tms_integrations._engines.client.http import Server, StatusError, field, nothing
from tms_integrations._engines.client.protocol import (
    Bucket,
    Completion,
    EngineError,
    FinishReason,
    Handle,
    Outcome,
    Request,
    Status,
    Tag,
    Traits,
    WeightsStatus,
    version_in,
)

T = TypeVar("T")

ENGINE_KIND = "a vllm.LLM"
SERVER_KIND = "a vLLM server that was started with VLLM_SERVER_DEV_MODE=1"
_COMMAND = "memory_saver_command"
_STATUS = field("status", str)
_SUCCESS = field("success", bool)


def for_engine(engine: Any) -> EngineClient | None:
    """A client if `engine` has the attributes of a `vllm.LLM`, or else None."""
    fits = hasattr(engine, "llm_engine") and hasattr(engine, "wake_up")
    return EngineClient(engine) if fits else None


def for_server(server: Server) -> ServerClient | None:
    """A client if `server` has vLLM's development routes, or else None."""
    return (
        ServerClient(server)
        if server.has_route("/is_sleeping", field("is_sleeping", bool))
        else None
    )


class _Setup(NamedTuple):
    """How the engine was started."""

    ranks: int
    sleep_mode: bool = True
    transfer_backend: str | None = "ipc"
    takes_handles: bool = True
    load_format: str = "auto"


class _Client(ABC):
    """The order of calls, which is the same in this process and over HTTP.

    vLLM admits requests as soon as all its memory is back. So the KV cache stays released until
    `serve`, and the client remembers what is asleep, so that no earlier wake restores it all.
    """

    _has_plugin = False
    _has_sleep_mode = False
    _perhaps_asleep = False  # without the plugin, a pause looks the same as a sleep
    _weights_asleep = False
    _cache_asleep = False
    _sleep_failed = False
    _update_unfinished = False

    @abstractmethod
    def _setup(self) -> _Setup: ...

    @abstractmethod
    def _is_sleeping(self) -> bool: ...

    @abstractmethod
    def drain(self, abort: bool) -> None: ...

    @abstractmethod
    def _sleep(self, level: int) -> None: ...

    @abstractmethod
    def _wake(self, tags: list[str]) -> bool:
        """Returns whether the engine now admits requests. No tags means all."""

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
            self._perhaps_asleep = not admitting and self._has_sleep_mode
            return Status(admitting)

        def read(states: list[Any]) -> Status:
            released = frozenset(tag for state in states for tag in state["released"])
            return Status(admitting, released, WeightsStatus.of([one["weights"] for one in states]))

        status = self._call_workers(_COMMAND, read, name="status")
        self._weights_asleep = "weights" in status.released
        self._cache_asleep = "kv_cache" in status.released
        self._sleep_failed = False
        return status

    def describe(self) -> Traits:
        setup = self._setup()
        self._has_plugin, self._has_sleep_mode = self._workers_have_plugin(), setup.sleep_mode
        needs = []
        if setup.transfer_backend != "ipc":
            needs.append("""--weight-transfer-config '{"backend": "ipc"}'""")
        if not setup.takes_handles:
            needs.append("VLLM_ALLOW_INSECURE_SERIALIZATION=1")
        return Traits(
            ranks=setup.ranks,
            handle_per_tensor=True,
            verifies=self._has_plugin,
            release_obstacle=None
            if setup.sleep_mode
            else "vLLM frees no memory unless it is started with --enable-memory-saver",
            ipc_obstacle=f"to take weights over CUDA IPC, vLLM needs {' and '.join(needs)}"
            if needs
            else None,
            disk_obstacle="vLLM reads no checkpoint after a start with --load-format dummy"
            if setup.load_format == "dummy"
            else None,
        )

    def release(self, tags: Collection[Tag], keep_weights: bool) -> None:
        if "weights" in tags:
            if not keep_weights:
                self._command("expect_push")
            self._weights_asleep = self._cache_asleep = self._sleep_failed = True
            self._sleep(1 if keep_weights else 2)
            self._sleep_failed = self._perhaps_asleep = False
            return
        if "kv_cache" in tags and not (self._cache_asleep or self._perhaps_asleep):
            self._release_cache()
            self._cache_asleep = True
        if "cuda_graph" in tags and not self._weights_asleep:
            logger.warning("vLLM releases 'cuda_graph' only together with 'weights'")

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
        if admitting:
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
        # Packed mode would make the worker copy every bucket into memory of its own first.
        self._call("init_weight_transfer_engine", init_info={"packed": False})
        self._call("start_weight_update")

    def _session_is_open(self) -> bool:
        """For workers without the plugin. Over HTTP, each answer comes as text."""
        return self._call_workers(
            "__getattr__", lambda flags: "True" in map(str, flags), attr="_weight_update_active"
        )

    def load(self, bucket: Bucket) -> None:
        infos = [self._update_info(bucket, handles) for handles in bucket.handles]
        self._call("update_weights", update_info=infos if len(infos) > 1 else infos[0])

    def _update_info(self, bucket: Bucket, handles: Sequence[Handle]) -> dict[str, Any]:
        from tms_integrations._torch.ipc import rebuild_args

        # A worker looks its own GPU up, puts in its own device number, and reads across GPUs
        # if the bucket lies on another.
        by_gpu = [
            dict.fromkeys(bucket.host_gpus, rebuild_args(handle, e.dtype, e.shape, e.offset, 0))
            for e, handle in zip(bucket.entries, handles, strict=True)
        ]
        return {
            "names": [entry.name for entry in bucket.entries],
            "dtype_names": [str(entry.dtype).removeprefix("torch.") for entry in bucket.entries],
            "shapes": [list(entry.shape) for entry in bucket.entries],
            **self._encode(by_gpu),
        }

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

    def commit(self, version: int) -> None:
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


class EngineClient(_Client):
    """A `vllm.LLM` in this process."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._core_is_here = hasattr(llm.llm_engine.engine_core, "engine_core")

    def _setup(self) -> _Setup:
        from vllm import envs

        config = self._llm.llm_engine.vllm_config
        parallel, transfer = config.parallel_config, config.weight_transfer_config
        # Under an external launcher, each process has its own LLM with one worker.
        alone = parallel.distributed_executor_backend == "external_launcher"
        return _Setup(
            ranks=1 if alone else parallel.world_size,
            sleep_mode=config.model_config.enable_sleep_mode,
            transfer_backend=transfer and transfer.backend,
            takes_handles=self._core_is_here or envs.VLLM_ALLOW_INSECURE_SERIALIZATION,
            load_format=config.load_config.load_format,
        )

    def _is_sleeping(self) -> bool:
        return bool(self._llm.llm_engine.is_sleeping())

    def drain(self, abort: bool) -> None:
        wait = not abort and self._llm.llm_engine.has_unfinished_requests()
        self._llm.sleep(level=0, mode="wait" if wait else "abort")

    def _sleep(self, level: int) -> None:
        self._llm.sleep(level=level)

    def _wake(self, tags: list[str]) -> bool:
        return bool(self._llm.wake_up(tags or None))

    def _call(self, operation: str, **fields: Any) -> None:
        getattr(self._llm, operation)(*([fields] if fields else []))

    def _call_workers(self, method: str, read: Callable[[list[Any]], T], **kwargs: Any) -> T:
        return read(self._llm.collective_rpc(method, kwargs=kwargs))

    def _label_weights(self, label: str) -> None:
        if hasattr(self._llm, "update_weight_version"):  # Early releases have no labels.
            self._llm.update_weight_version(label)

    def _reset_caches(self) -> bool:
        self._llm.llm_engine.reset_encoder_cache()
        return bool(self._llm.reset_prefix_cache(reset_connector=True))

    def _release_cache(self) -> None:
        if self._core_is_here:
            # No loop steps this core, so it has yet to clear its last requests away.
            client = self._llm.llm_engine.engine_core
            while client.engine_core.scheduler.has_requests() or client.engine_core.batch_queue:
                client.get_output()
        self._llm.release_kv_cache_memory()

    def _encode(self, handles: list[dict[str, Any]]) -> dict[str, Any]:
        return {"ipc_handles": handles} if self._core_is_here else super()._encode(handles)

    def generate(self, prompts: list[list[int]], request: Request) -> list[Completion]:
        from vllm import SamplingParams

        results = self._llm.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            SamplingParams(**_sampling(request)),
            use_tqdm=False,
        )
        completions = []
        for output in (output for result in results for output in result.outputs):
            steps = zip(output.token_ids, output.logprobs or (), strict=True)
            spans = getattr(output, "weight_versions", None)
            completions.append(
                Completion(
                    token_ids=list(output.token_ids),
                    logprobs=[candidates[token].logprob for token, candidates in steps],
                    finish_reason=_finish_reason(output.finish_reason),
                    weights_version=version_in(
                        spans and spans[-1].version, request.weights_version
                    ),
                )
            )
        return completions


class ServerClient(_Client):
    """A `vllm serve` in development mode."""

    def __init__(self, server: Server) -> None:
        self._server = server

    def _setup(self) -> _Setup:
        ranks = self._server.get("/get_world_size", field("world_size", int))

        def read(info: Any) -> _Setup:
            config = info["vllm_config"]
            return _Setup(
                ranks=ranks,
                sleep_mode=config["model_config"]["enable_sleep_mode"],
                transfer_backend=(config["weight_transfer_config"] or {}).get("backend"),
                takes_handles=info["vllm_env"]["VLLM_ALLOW_INSECURE_SERIALIZATION"],
                load_format=config["load_config"]["load_format"],
            )

        try:
            return self._server.get("/server_info", read, config_format="json")
        except StatusError as error:
            # The route also collects facts about the server's host, which can fail.
            logger.warning("cannot check how vLLM was started: %s", error)
            return _Setup(ranks)

    def _is_sleeping(self) -> bool:
        return self._server.get("/is_sleeping", field("is_sleeping", bool))

    def drain(self, abort: bool) -> None:
        self._server.post("/pause", _STATUS, query={"mode": "abort" if abort else "wait"})

    def _sleep(self, level: int) -> None:
        self._server.post("/sleep", _STATUS, query={"level": level})

    def _wake(self, tags: list[str]) -> bool:
        return self._server.post("/wake_up", _STATUS, query={"tags": tags}) == "awake"

    def _release_cache(self) -> None:
        self._server.post("/release_kv_cache_memory", _STATUS)

    def _call(self, operation: str, **fields: Any) -> None:
        self._server.post(f"/{operation}", field("message", str), fields)

    def _call_workers(self, method: str, read: Callable[[list[Any]], T], **kwargs: Any) -> T:
        return self._server.post(
            "/collective_rpc",
            lambda reply: read(field("results", list)(reply)),
            {"method": method, "kwargs": kwargs},
        )

    def _label_weights(self, label: str) -> None:
        self._server.post("/update_weight_version", _SUCCESS, {"new_version": label})

    def _reset_caches(self) -> bool:
        self._server.post("/reset_encoder_cache", nothing)
        return self._server.post("/reset_prefix_cache", _SUCCESS, query={"reset_external": "true"})

    def generate(self, prompts: list[list[int]], request: Request) -> list[Completion]:
        def read(reply: Any) -> list[Completion]:
            choices = sorted(reply["choices"], key=lambda choice: choice["index"])
            return [_completion(choice, request) for choice in choices]

        extras = {"prompt": prompts, "return_token_ids": True, "return_weight_versions": True}
        return self._server.post("/v1/completions", read, _sampling(request) | extras)


def _sampling(request: Request) -> dict[str, Any]:
    return {**request.sampling, "max_tokens": request.max_new_tokens, "n": request.n, "logprobs": 0}


def _completion(choice: Mapping[str, Any], request: Request) -> Completion:
    token_ids, spans = list(choice["token_ids"] or ()), choice.get("weight_versions")
    return Completion(
        token_ids=token_ids,
        logprobs=list(choice["logprobs"]["token_logprobs"]) if token_ids else [],
        finish_reason=_finish_reason(choice["finish_reason"]),
        weights_version=version_in(spans and spans[-1]["version"], request.weights_version),
    )


def _finish_reason(reason: str) -> FinishReason:
    if reason == "error":
        raise EngineError("a request ended with an error; the engine's log has the cause")
    return "length" if reason == "length" else "abort" if reason == "abort" else "stop"
