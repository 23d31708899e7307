"""Drives an SGLang engine or server for `rlhf`."""

from __future__ import annotations

import base64
import contextlib
import pickle
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any

from tms_integrations._engines.client.http import Server
from tms_integrations._engines.client.protocol import (
    TAGS,
    Bucket,
    Completion,
    EngineError,
    Handle,
    Tag,
    Traits,
)
from tms_integrations.sglang import DISCARD_PARAMETERS

ENGINE_KIND = "an sgl.Engine"
SERVER_KIND = "an SGLang server"

# Each key is the name of a route, and of a method of the tokenizer manager.
_REQUEST_TYPES = {
    "pause_generation": "PauseGenerationReqInput",
    "continue_generation": "ContinueGenerationReqInput",
    "release_memory_occupation": "ReleaseMemoryOccupationReqInput",
    "resume_memory_occupation": "ResumeMemoryOccupationReqInput",
    "begin_weight_update": "BeginWeightUpdateReqInput",
    "update_weights_from_tensor": "UpdateWeightsFromTensorReqInput",
    "end_weight_update": "EndWeightUpdateReqInput",
    "update_weights_from_disk": "UpdateWeightFromDiskReqInput",
}


def for_engine(engine: Any, timeout: float) -> EngineClient | None:
    """A client if `engine` has the attributes of an `sgl.Engine`, or else None."""
    fits = hasattr(engine, "tokenizer_manager") and hasattr(engine, "loop")
    return EngineClient(engine, timeout) if fits else None


def for_server(server: Server) -> ServerClient | None:
    """A client if `server` has SGLang's routes, or else None."""
    return ServerClient(server) if server.has_route("/model_info") else None


class _Client(ABC):
    """The order of calls, which is the same in this process and over HTTP."""

    @abstractmethod
    def _call(self, operation: str, **fields: Any) -> None: ...

    @abstractmethod
    def _flush_when_idle(self) -> None: ...

    @abstractmethod
    def _server_info(self) -> Mapping[str, Any]: ...

    @abstractmethod
    def _generate(self, **request: Any) -> Any: ...

    def reports(self) -> list[dict[str, Any]]:
        """The plugin's report for each replica. The list is empty if the plugin is off."""
        states = self._server_info()["internal_states"]
        return [state["memory_saver"] for state in states if "memory_saver" in state]

    def describe(self) -> Traits:
        info = self._server_info()
        return Traits(
            always_keeps=not all("memory_saver" in state for state in info["internal_states"]),
            keep_obstacle=None
            if info["enable_weights_cpu_backup"]
            else "SGLang keeps released weights only with --enable-weights-cpu-backup",
            ranks=info["tp_size"] * info["pp_size"],
            release_obstacle=None
            if info["enable_memory_saver"]
            else "SGLang frees no memory unless it is started with --enable-memory-saver",
            ipc_obstacle=None
            if info["dp_size"] == 1
            else "SGLang takes no tensors when dp_size > 1: start one replica for each, "
            "or pass transport='disk'",
        )

    def drain(self, abort: bool) -> None:
        # SGLang has no pause that lets requests finish, but a flush can wait for them.
        if not abort:
            self._flush_when_idle()
        self._call("pause_generation", mode="abort")
        self._flush_when_idle()

    def release(self, tags: Collection[Tag], keep_weights: bool) -> None:
        # Without our plugin, SGLang passes over a tag that it does not know.
        extra = [DISCARD_PARAMETERS] if "weights" in tags and not keep_weights else []
        self._call("release_memory_occupation", tags=[*sorted(tags), *extra])

    def resume(self, tags: Collection[Tag]) -> None:
        self._call("resume_memory_occupation", tags=sorted(tags))

    def serve(self) -> None:
        self.resume(TAGS)
        self._call("continue_generation")

    def begin_update(self) -> None:
        try:
            self._call("begin_weight_update")
        except EngineError as error:
            if "already open" not in str(error):
                raise
            self.cancel_update()
            self._call("begin_weight_update")

    def load(self, bucket: Bucket) -> None:
        self._call(
            "update_weights_from_tensor",
            serialized_named_tensors=[_payload(bucket, handle) for (handle,) in bucket.handles],
            load_format="flattened_bucket",
            flush_cache=False,
        )

    def end_update(self) -> None:
        self._call("end_weight_update")
        self._flush_when_idle()

    def cancel_update(self) -> None:
        # It closes the session even when it complains that the update is incomplete.
        with contextlib.suppress(EngineError):
            self._call("end_weight_update")

    def reload(self, folder: str) -> None:
        self._call("update_weights_from_disk", model_path=folder, load_format="safetensors")

    def generate(
        self, prompts: list[list[int]], max_new_tokens: int, sampling: Mapping[str, Any]
    ) -> list[Completion]:
        replies = self._generate(
            input_ids=prompts,
            sampling_params={**sampling, "max_new_tokens": max_new_tokens},
            return_logprob=True,
        )
        return [_completion(reply["meta_info"]) for reply in replies]


class EngineClient(_Client):
    """An `sgl.Engine` in this process."""

    def __init__(self, engine: Any, timeout: float) -> None:
        self._engine = engine
        self._timeout = timeout

    def _loop(self) -> Any:
        if self._engine.loop.is_running():
            raise EngineError(
                "this sgl.Engine's event loop is running, so it cannot take blocking calls: "
                "drive it from synchronous code, or start it as a server and pass the URL"
            )
        return self._engine.loop

    def _call(self, operation: str, **fields: Any) -> None:
        # Engine has no method to pause with, so every call goes to its tokenizer manager.
        from sglang.srt.managers import io_struct

        request = getattr(io_struct, _REQUEST_TYPES[operation])(**fields)
        method = getattr(self._engine.tokenizer_manager, operation)
        reply = self._loop().run_until_complete(method(request))
        if reply is not None and not reply[0]:
            raise EngineError(f"{operation} failed: {reply[1]}")

    def _flush_when_idle(self) -> None:
        flush = self._engine.tokenizer_manager.flush_cache
        reply = self._loop().run_until_complete(flush(timeout_s=self._timeout))
        if not reply.success:
            raise EngineError(f"flush_cache failed: {reply.message}")

    def _server_info(self) -> Mapping[str, Any]:
        self._loop()
        return dict(self._engine.get_server_info())

    def _generate(self, **request: Any) -> Any:
        return self._engine.generate(**request)


class ServerClient(_Client):
    """An `sglang.launch_server`."""

    def __init__(self, server: Server) -> None:
        self._server = server

    def _call(self, operation: str, **fields: Any) -> None:
        if payloads := fields.get("serialized_named_tensors"):
            fields["serialized_named_tensors"] = [base64.b64encode(p).decode() for p in payloads]
        self._server.post(f"/{operation}", fields, admin=True)

    def _flush_when_idle(self) -> None:
        query = {"timeout": self._server.timeout}
        self._server.post("/flush_cache", query=query, admin=True, grace=5)

    def _server_info(self) -> Mapping[str, Any]:
        return dict(self._server.get("/server_info"))

    def _generate(self, **request: Any) -> Any:
        return self._server.post("/generate", request)


def _payload(bucket: Bucket, handle: Handle) -> bytes:
    """One rank's bucket, built only of what SGLang's unpickler admits and without importing it."""
    import torch

    from tms_integrations._torch import ipc

    metadata = [
        SimpleNamespace(
            name=entry.name,
            shape=torch.Size(entry.shape),
            dtype=entry.dtype,
            start_idx=entry.offset,
            end_idx=entry.offset + entry.nbytes,
            numel=entry.nbytes,
        )
        for entry in bucket.entries
    ]
    # SGLang accepts a UUID for the device, so the two processes may number GPUs differently.
    tensor = ipc.SharedTensor(
        ipc.rebuild_args(handle, torch.uint8, (handle.nbytes,), 0, bucket.gpu)
    )
    return pickle.dumps({"flattened_tensor": tensor, "metadata": metadata}, protocol=4)


def _completion(info: Mapping[str, Any]) -> Completion:
    if info["finish_reason"]["type"] == "abort":
        raise EngineError(f"a request was aborted: {info['finish_reason'].get('message')}")
    rows = info["output_token_logprobs"]
    return Completion([row[1] for row in rows], [row[0] for row in rows])
