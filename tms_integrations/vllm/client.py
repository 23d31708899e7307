"""Drives a `vllm.LLM` or a vLLM server for `rlhf`."""

from __future__ import annotations

import base64
import contextlib
import logging
import pickle
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from tms_integrations._engines.client.http import Server, StatusError
from tms_integrations._engines.client.protocol import (
    Bucket,
    Completion,
    EngineError,
    Handle,
    Tag,
    Traits,
)

_logger = logging.getLogger("tms_integrations")

ENGINE_KIND = "a vllm.LLM"
SERVER_KIND = "a vLLM server that was started with VLLM_SERVER_DEV_MODE=1"


def for_engine(engine: Any) -> EngineClient | None:
    """A client if `engine` has the attributes of a `vllm.LLM`, or else None."""
    fits = hasattr(engine, "llm_engine") and hasattr(engine, "wake_up")
    return EngineClient(engine) if fits else None


def for_server(server: Server) -> ServerClient | None:
    """A client if `server` has vLLM's development routes, or else None."""
    return ServerClient(server) if server.has_route("/is_sleeping") else None


class _Setup(NamedTuple):
    """How the engine was started."""

    asleep: bool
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

    _weights_asleep = False
    _cache_asleep = False
    _sleep_failed = False
    _update_unfinished = False

    @abstractmethod
    def _setup(self) -> _Setup: ...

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
    def _call_workers(self, method: str, **kwargs: Any) -> None: ...

    @abstractmethod
    def _reset_caches(self) -> bool: ...

    def _release_cache(self) -> None:
        self._call("release_kv_cache_memory")

    def _encode(self, handles: list[dict[str, Any]]) -> dict[str, Any]:
        return {"ipc_handles_pickled": base64.b64encode(pickle.dumps(handles)).decode()}

    def describe(self) -> Traits:
        setup = self._setup()
        self._weights_asleep = self._cache_asleep = self._update_unfinished = setup.asleep
        needs = []
        if setup.transfer_backend != "ipc":
            needs.append("""--weight-transfer-config '{"backend": "ipc"}'""")
        if not setup.takes_handles:
            needs.append("VLLM_ALLOW_INSECURE_SERIALIZATION=1")
        return Traits(
            ranks=setup.ranks,
            handle_per_tensor=True,
            found_asleep=setup.asleep,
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
            self._weights_asleep = self._cache_asleep = self._sleep_failed = True
            self._sleep(1 if keep_weights else 2)
            self._sleep_failed = False
            return
        if "kv_cache" in tags and not self._cache_asleep:
            self._release_cache()
            self._cache_asleep = True
        if "cuda_graph" in tags and not self._weights_asleep:
            _logger.warning("vLLM releases 'cuda_graph' only together with 'weights'")

    def resume(self, tags: Collection[Tag]) -> None:
        if "weights" not in tags or not self._weights_asleep:
            return
        if self._sleep_failed:
            # A worker may have gone to sleep while the engine believes that none did.
            self._call_workers("wake_up")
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
        self._weights_asleep = self._cache_asleep = False

    def begin_update(self) -> None:
        if self._update_unfinished:
            self.cancel_update()
        self._update_unfinished = True
        # Packed mode would make the worker copy every bucket into memory of its own first.
        self._call("init_weight_transfer_engine", init_info={"packed": False})
        try:
            self._call("start_weight_update")
        except Exception as error:
            if "already active" not in str(error):
                raise
            self.cancel_update()
            self._call("start_weight_update")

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

    def end_update(self) -> None:
        self._call("finish_weight_update")
        self._update_unfinished = False
        self._drop_stale_caches()

    def cancel_update(self) -> None:
        # Only a finish makes vLLM forget its half-loaded layers, and it needs an open session,
        # which a failed load has closed. Either call may rightly be refused.
        for operation in ("start_weight_update", "finish_weight_update"):
            with contextlib.suppress(Exception):
                self._call(operation)

    def reload(self, folder: str) -> None:
        self._call_workers("reload_weights", weights_path=folder)
        self._drop_stale_caches()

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
            asleep=self._llm.llm_engine.is_sleeping(),
            ranks=1 if alone else parallel.world_size,
            sleep_mode=config.model_config.enable_sleep_mode,
            transfer_backend=transfer and transfer.backend,
            takes_handles=self._core_is_here or envs.VLLM_ALLOW_INSECURE_SERIALIZATION,
            load_format=config.load_config.load_format,
        )

    def drain(self, abort: bool) -> None:
        wait = not abort and self._llm.llm_engine.has_unfinished_requests()
        self._llm.sleep(level=0, mode="wait" if wait else "abort")

    def _sleep(self, level: int) -> None:
        self._llm.sleep(level=level)

    def _wake(self, tags: list[str]) -> bool:
        return bool(self._llm.wake_up(tags or None))

    def _call(self, operation: str, **fields: Any) -> None:
        getattr(self._llm, operation)(*([fields] if fields else []))

    def _call_workers(self, method: str, **kwargs: Any) -> None:
        self._llm.collective_rpc(method, kwargs=kwargs)

    def _reset_caches(self) -> bool:
        self._llm.llm_engine.reset_encoder_cache()
        return bool(self._llm.reset_prefix_cache(reset_connector=True))

    def _release_cache(self) -> None:
        if self._core_is_here:
            # No loop steps this core, so it has yet to clear its last requests away.
            client = self._llm.llm_engine.engine_core
            while client.engine_core.scheduler.has_requests() or client.engine_core.batch_queue:
                client.get_output()
        super()._release_cache()

    def _encode(self, handles: list[dict[str, Any]]) -> dict[str, Any]:
        return {"ipc_handles": handles} if self._core_is_here else super()._encode(handles)

    def generate(
        self, prompts: list[list[int]], max_new_tokens: int, sampling: Mapping[str, Any]
    ) -> list[Completion]:
        from vllm import SamplingParams

        results = self._llm.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            SamplingParams(**{**sampling, "max_tokens": max_new_tokens, "logprobs": 0}),
            use_tqdm=False,
        )
        completions = []
        for output in (result.outputs[0] for result in results):
            _check_finish(output.finish_reason)
            steps = zip(output.token_ids, output.logprobs, strict=True)
            logprobs = [candidates[token].logprob for token, candidates in steps]
            completions.append(Completion(list(output.token_ids), logprobs))
        return completions


class ServerClient(_Client):
    """A `vllm serve` in development mode."""

    def __init__(self, server: Server) -> None:
        self._server = server

    def reports(self) -> list[dict[str, Any]]:
        """The plugin's report for each worker. The list is empty if the plugin is off."""
        # Calling a method that the workers lack would put vLLM's executor out of step with them.
        if "tms_untagged_bytes" not in str(self._server.get("/metrics")):
            return []
        return list(
            self._server.post("/collective_rpc", {"method": "memory_saver_stats"})["results"]
        )

    def _setup(self) -> _Setup:
        setup = _Setup(
            asleep=self._server.get("/is_sleeping")["is_sleeping"],
            ranks=self._server.get("/get_world_size")["world_size"],
        )
        try:
            info = self._server.get("/server_info", config_format="json")
        except StatusError as error:
            # The route also collects facts about the server's host, which can fail.
            _logger.warning("cannot check how vLLM was started: %s", error)
            return setup
        config = info["vllm_config"]
        return setup._replace(
            sleep_mode=config["model_config"]["enable_sleep_mode"],
            transfer_backend=(config["weight_transfer_config"] or {}).get("backend"),
            takes_handles=info["vllm_env"]["VLLM_ALLOW_INSECURE_SERIALIZATION"],
            load_format=config["load_config"]["load_format"],
        )

    def drain(self, abort: bool) -> None:
        self._server.post("/pause", query={"mode": "abort" if abort else "wait"})

    def _sleep(self, level: int) -> None:
        self._server.post("/sleep", query={"level": level})

    def _wake(self, tags: list[str]) -> bool:
        return bool(self._server.post("/wake_up", query={"tags": tags})["status"] == "awake")

    def _call(self, operation: str, **fields: Any) -> None:
        self._server.post(f"/{operation}", fields)

    def _call_workers(self, method: str, **kwargs: Any) -> None:
        self._server.post("/collective_rpc", {"method": method, "kwargs": kwargs})

    def _reset_caches(self) -> bool:
        self._server.post("/reset_encoder_cache")
        reply = self._server.post("/reset_prefix_cache", query={"reset_external": "true"})
        return bool(reply["success"])

    def generate(
        self, prompts: list[list[int]], max_new_tokens: int, sampling: Mapping[str, Any]
    ) -> list[Completion]:
        fixed = {"max_tokens": max_new_tokens, "logprobs": 0, "return_token_ids": True}
        reply = self._server.post("/v1/completions", {**sampling, **fixed, "prompt": prompts})
        completions = []
        for choice in sorted(reply["choices"], key=lambda choice: choice["index"]):
            _check_finish(choice["finish_reason"])
            logprobs = choice["logprobs"]["token_logprobs"]
            completions.append(Completion(choice["token_ids"], logprobs))
        return completions


def _check_finish(reason: str) -> None:
    if reason in ("abort", "error"):
        raise EngineError(f"a request ended with {reason!r}")
