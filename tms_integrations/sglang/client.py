"""Drives an SGLang engine or server for `rlhf`."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from http import HTTPStatus
from typing import Any, TypeVar

from tms_integrations._engines.client import event_loop
from tms_integrations._engines.client.http import Server, StatusError, field, nothing
from tms_integrations._engines.client.protocol import (
    TAGS,
    Bucket,
    Completion,
    EngineError,
    Entry,
    Group,
    NoAnswerError,
    Outcome,
    Request,
    Status,
    Tag,
    Traits,
    WeightsStatus,
    version_in,
)
from tms_integrations._engines.wording import printable
from tms_integrations.sglang import DISCARD_PARAMETERS, _buckets, _commands, _releases, _traits

T = TypeVar("T")
_Info = Mapping[str, Any]

ENGINE_KIND = "an sgl.Engine"
SERVER_KIND = "an SGLang server"
_ABORTED = 499
_RANKS_SHARE = 0.8  # of the timeout, so that the ranks give a group up in time to say why


def _flags(reply: Any) -> list[bool]:
    if not (isinstance(reply, list) and all(isinstance(flag, bool) for flag in reply)):
        raise TypeError(reply)
    return reply


def _plain_text(reply: Any) -> None:
    if reply.lstrip().startswith("<"):
        raise ValueError(reply)


# Each key is the name of a route, and of a method of the tokenizer manager. It has the type of its
# request, and a function that recognises the server's reply.
_OPERATIONS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "pause_generation": ("PauseGenerationReqInput", field("status", str)),
    "continue_generation": ("ContinueGenerationReqInput", field("status", str)),
    "release_memory_occupation": ("ReleaseMemoryOccupationReqInput", nothing),
    "resume_memory_occupation": ("ResumeMemoryOccupationReqInput", nothing),
    "begin_weight_update": ("BeginWeightUpdateReqInput", field("success", bool)),
    "update_weights_from_tensor": ("UpdateWeightsFromTensorReqInput", field("success", bool)),
    "init_weights_update_group": ("InitWeightsUpdateGroupReqInput", field("success", bool)),
    "destroy_weights_update_group": ("DestroyWeightsUpdateGroupReqInput", field("success", bool)),
    "update_weights_from_distributed": (
        "UpdateWeightsFromDistributedReqInput",
        field("success", bool),
    ),
    "end_weight_update": ("EndWeightUpdateReqInput", field("message", str)),
    "update_weights_from_disk": ("UpdateWeightFromDiskReqInput", field("message", str)),
    "update_weight_version": ("UpdateWeightVersionReqInput", field("success", bool)),
    "set_internal_state": ("SetInternalStateReq", _flags),
}


def for_engine(engine: Any, timeout: float) -> EngineClient | None:
    """A client if `engine` has the attributes of an `sgl.Engine`, or else None."""
    fits = hasattr(engine, "tokenizer_manager") and hasattr(engine, "loop")
    return EngineClient(engine, timeout) if fits else None


def for_server(server: Server) -> ServerClient | None:
    """A client if `server` has SGLang's routes, or else None."""
    return (
        ServerClient(server) if server.has_route("/model_info", field("model_path", str)) else None
    )


class _Client(ABC):
    """The order of calls, which is the same in this process and over HTTP."""

    _timeout: float
    # `describe` sets these.
    _has_plugin = False
    _keeps_weights = False
    _features = _releases.features(_releases.NEWEST)
    _replicas = 1
    _gpus: tuple[str, ...] = ()

    _group: Group | None = None  # the one that the ranks have joined, if no plugin knows it

    @abstractmethod
    def _call(self, operation: str, **fields: Any) -> Any: ...

    @abstractmethod
    def _flush_when_idle(self) -> None: ...

    @abstractmethod
    def _server_info(self, read: Callable[[_Info], T]) -> T: ...

    @abstractmethod
    def _admits_requests(self) -> bool: ...

    @abstractmethod
    def _generate(self, read: Callable[[Any], T], **request: Any) -> T: ...

    def reports(self) -> list[dict[str, Any]]:
        """The plugin's report for each rank. The list is empty if the plugin is off."""
        return self._server_info(_traits.reports)

    def describe(self) -> Traits:
        def read(info: _Info) -> Traits:
            self._features = _releases.features(_traits.release(info))
            self._replicas = _traits.replicas(info)
            return _traits.traits(info)

        traits = self._server_info(read)
        self._has_plugin, self._keeps_weights = traits.verifies, not traits.keep_obstacle
        self._gpus = traits.gpus
        return traits

    def status(self) -> Status:
        admitting = self._admits_requests()
        if not self._has_plugin:
            return Status(admitting)

        def read(info: _Info) -> Status:
            reports = _traits.reports(info)
            tags = [(tag, one["tags"][tag]) for one in reports for tag in TAGS]
            return Status(
                admitting,
                frozenset(tag for tag, stats in tags if stats["state"] == "paused"),
                WeightsStatus.of([one["weights"] for one in reports]),
                sum(stats["size_bytes"] for _, stats in tags),
            )

        return self._server_info(read)

    def drain(self, abort: bool) -> None:
        # SGLang has no pause that lets requests finish, but a flush can wait for them.
        if not abort:
            self._flush_when_idle()
        self._call("pause_generation", mode="abort")
        self._flush_when_idle()

    def release(self, tags: Collection[Tag], keep_weights: bool) -> None:
        # With this tag, the plugin backs up what no push replaces, even without the backup flag.
        discard = "weights" in tags and not (keep_weights and self._keeps_weights)
        extra = [DISCARD_PARAMETERS] if discard else []
        self._call("release_memory_occupation", tags=[*sorted(tags), *extra])

    def resume(self, tags: Collection[Tag]) -> None:
        # Where it is not safe to resume an active tag, no release has been allowed either.
        if self._has_plugin or self._features.has_safe_control:
            self._call("resume_memory_occupation", tags=sorted(tags))

    def serve(self) -> None:
        self.resume(TAGS)
        self._call("continue_generation")

    def begin_update(self) -> None:
        if self._has_plugin and not self._gpus:
            self._gpus = self._server_info(_traits.gpus)  # The pipeline is idle by now.
        self._command("begin_push")
        if not self._features.has_sessions:
            return
        fields = self._features.target_only["begin_weight_update"]
        try:
            self._call("begin_weight_update", **fields)
        except EngineError as error:
            if self._has_plugin or isinstance(error, NoAnswerError):
                raise
            self.cancel_update()  # A trainer that died may have left its session open.
            self._call("begin_weight_update", **fields)

    def try_bucket(self, bucket: Bucket) -> None:
        self._command("try_bucket", payloads=_as_text(self._payloads(bucket)))

    def load(self, bucket: Bucket) -> None:
        operation, payloads = "update_weights_from_tensor", self._payloads(bucket)
        fields = self._bucket_fields(operation)
        if self._replicas > 1:
            self._command("load", payloads=_as_text(payloads), fields=fields)
        else:
            self._call(operation, serialized_named_tensors=payloads, **fields)

    def join(self, group: Group) -> None:
        if self._has_plugin:
            options = {"backend": _buckets.BACKEND, "timeout": self._timeout * _RANKS_SHARE}
            self._command("join", group=dataclasses.asdict(group), **options)
            return
        earlier, self._group = self._group, group
        if earlier:
            with contextlib.suppress(EngineError):  # The ranks may never have joined it.
                self._call("destroy_weights_update_group", group_name=earlier.name)
        self._call(
            "init_weights_update_group",
            master_address=group.address,
            master_port=group.port,
            rank_offset=1,
            world_size=group.size,
            group_name=group.name,
            backend=_buckets.BACKEND,
        )

    def receive(self, group: Group, entries: Sequence[Entry]) -> None:
        operation = "update_weights_from_distributed"
        fields = self._bucket_fields(operation) | _buckets.broadcast_fields(entries)
        fields["group_name"] = group.name
        if self._has_plugin:
            self._command("receive", fields=fields)
        else:
            self._call(operation, **fields)

    def end_update(self) -> Outcome | None:
        if not self._features.has_sessions:
            self._command("end_push")
            self._flush_when_idle()
            reports = [report["weights"] for report in self.reports()]
            return Outcome.of(reports) if self._has_plugin else None
        message = self._call("end_weight_update")
        self._flush_when_idle()
        return self._outcome(message)

    def reload(self, folder: str) -> Outcome | None:
        self._command("begin_push")
        request = {"model_path": folder, "load_format": "safetensors"}
        return self._outcome(self._call("update_weights_from_disk", **request))

    def commit(self, version: int) -> None:
        self._call("update_weight_version", new_version=str(version), abort_all_requests=False)
        self._command("commit_push", version=version)

    def cancel_update(self) -> None:
        self._command("abandon_push")
        if self._features.has_sessions and not self._has_plugin:
            # It closes the session even when it complains that the update is incomplete.
            with contextlib.suppress(EngineError):
                self._call("end_weight_update")

    def generate(self, prompts: list[list[int]], request: Request) -> list[Completion]:
        return self._generate(
            lambda replies: [_completion(reply, request) for reply in replies],
            # SGLang's Rust front end has no `n`, so each prompt is repeated.
            input_ids=[prompt for prompt in prompts for _ in range(request.n)],
            sampling_params={**request.sampling, "max_new_tokens": request.max_new_tokens},
            return_logprob=True,
        )

    def _payloads(self, bucket: Bucket) -> list[bytes]:
        gpus = self._gpus or [bucket.gpu] * len(bucket.handles)
        return [
            _buckets.payload(bucket.entries, handle, gpu)
            for (handle,), gpu in zip(bucket.handles, gpus, strict=True)
        ]

    def _bucket_fields(self, operation: str) -> dict[str, Any]:
        target_only = self._features.target_only.get(operation, {})
        return {"load_format": "flattened_bucket", "flush_cache": False, **target_only}

    def _command(self, name: str, **arguments: Any) -> None:
        request = _commands.encode(name, **arguments)
        if not self._has_plugin or all(self._call("set_internal_state", server_args=request)):
            return
        workers: dict[str, list[str]] = {}
        for report in self.reports():
            if cause := report["command_failure"]:
                workers.setdefault(cause, []).append(report["worker"])
        causes = "; ".join(f"{', '.join(names)}: {cause}" for cause, names in workers.items())
        raise EngineError(f"{name} failed on {printable(causes) or 'a rank; its log says why'}")

    def _outcome(self, message: str) -> Outcome | None:
        try:
            return Outcome.of(_commands.decode_reports(message)) if self._has_plugin else None
        except ValueError:
            raise EngineError(f"the plugin did not follow the push: {printable(message)}") from None


class EngineClient(_Client):
    """An `sgl.Engine` in this process."""

    def __init__(self, engine: Any, timeout: float) -> None:
        self._engine = engine
        self._manager = engine.tokenizer_manager
        self._timeout = timeout

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        bound = getattr(self._manager, "event_loop", None)
        loop = bound or self._engine.loop
        if loop is not event_loop.running_here():
            return event_loop.run(coroutine, loop)
        # The engine was made inside the loop that is now waiting for this call.
        if bound is None:
            with contextlib.closing(asyncio.new_event_loop()) as own:
                try:
                    return event_loop.run(coroutine, own)
                finally:
                    event_loop.run(self._unbind(), own)
        coroutine.close()
        raise EngineError(
            "this sgl.Engine is tied to the event loop that is making this call, so the call would "
            "block it. Make the call in a thread: await asyncio.to_thread(rollout.generate, ...)"
        )

    async def _unbind(self) -> None:
        """SGLang ties itself to the loop of its first call. Undo that, so any loop can be next."""
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._manager.asyncio_tasks -= tasks
        self._manager.event_loop = None

    def _call(self, operation: str, **fields: Any) -> Any:
        # Engine has no method to pause with, so every call goes to its tokenizer manager.
        from sglang.srt.managers import io_struct

        if operation == "update_weight_version" and not self._features.has_version_method:
            return self._manager._update_weight_version_if_provided(fields["new_version"])
        request = getattr(io_struct, _OPERATIONS[operation][0])(**fields)
        reply = self._run(getattr(self._manager, operation)(request))
        if isinstance(reply, tuple) and not reply[0]:
            raise EngineError(f"{operation} failed: {printable(reply[1])}")
        return reply[1] if isinstance(reply, tuple) else reply

    def _flush_when_idle(self) -> None:
        reply = self._run(self._manager.flush_cache(timeout_s=self._timeout))
        if not reply.success:
            raise EngineError(f"flush_cache failed: {reply.message}")

    def _server_info(self, read: Callable[[_Info], T]) -> T:
        from sglang.version import __version__

        states = self._run(self._manager.get_internal_state())
        # Each state starts with the server's arguments.
        return read({**states[0], "internal_states": states, "version": __version__})

    def _admits_requests(self) -> bool:
        return not self._manager.is_pause

    def _generate(self, read: Callable[[Any], T], **request: Any) -> T:
        return read(self._run(self._engine.async_generate(**request)))


class ServerClient(_Client):
    """An `sglang.launch_server`."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._timeout = server.timeout
        self._continued = False

    def _call(self, operation: str, **fields: Any) -> Any:
        if payloads := fields.get("serialized_named_tensors"):
            fields["serialized_named_tensors"] = _as_text(payloads)
        if operation == "pause_generation":
            self._note_pause(True)
        reply = self._server.post(f"/{operation}", _OPERATIONS[operation][1], fields, admin=True)
        if operation == "continue_generation":
            self._note_pause(False)
        return reply

    def _note_pause(self, paused: bool) -> None:
        self._continued = not paused
        if not self._features.has_ready_route:
            self._command("note_pause", paused=paused)

    def _flush_when_idle(self) -> None:
        query = {"timeout": self._server.timeout}
        self._server.post("/flush_cache", _plain_text, query=query, admin=True, grace=5)

    def _server_info(self, read: Callable[[_Info], T]) -> T:
        return self._server.get("/server_info", read)

    def _admits_requests(self) -> bool:
        if not self._features.has_ready_route:
            return not any(report["paused"] for report in self.reports())
        # /ready also fails from a health check that met a release until the next health check.
        # So it is not asked once this client has told the server to continue.
        if self._continued:
            return True
        try:
            self._server.get("/ready", nothing)
        except StatusError as error:
            if error.status != HTTPStatus.SERVICE_UNAVAILABLE:
                raise
            return False
        return True

    def _generate(self, read: Callable[[Any], T], **request: Any) -> T:
        return self._server.post("/generate", read, request)


def _as_text(payloads: list[bytes]) -> list[str]:
    return [base64.b64encode(payload).decode() for payload in payloads]


def _completion(reply: _Info, request: Request) -> Completion:
    if error := reply.get("error"):  # The Rust front end puts this in a request's place.
        if error["code"] != _ABORTED:
            raise EngineError(f"a request failed: {printable(error['message'])}")
        return Completion([], [], "abort", request.weights_version)
    info = reply["meta_info"]
    reason = info["finish_reason"]["type"]
    # A request that was aborted before its first token may have no such list.
    rows = info.get("output_token_logprobs") or []
    return Completion(
        token_ids=[row[1] for row in rows],
        logprobs=[row[0] for row in rows],
        finish_reason=reason,
        weights_version=version_in(info.get("weight_version"), request.weights_version),
    )
