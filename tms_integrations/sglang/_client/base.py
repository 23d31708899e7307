"""What Rollout's calls mean in SGLang's terms."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from tms_integrations._engines.client.http import field, nothing
from tms_integrations._engines.client.protocol import (
    TAGS,
    Adapter,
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
from tms_integrations.sglang._traits import Info

T = TypeVar("T")

_ABORTED = 499
_RANKS_SHARE = 0.8  # of the timeout, so that the ranks give a group up in time to say why


def _flags(reply: Any) -> list[bool]:
    if not (isinstance(reply, list) and all(isinstance(flag, bool) for flag in reply)):
        raise TypeError(reply)
    return reply


# Each key is the name of a route, and of a method of the tokenizer manager. It has the type of its
# request, and a function that recognises the server's reply.
OPERATIONS: dict[str, tuple[str, Callable[[Any], Any]]] = {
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


class BaseClient(ABC):
    """The order of calls, which is the same in this process and over HTTP."""

    _timeout: float
    # `describe` sets these.
    _has_plugin = False
    _keeps_weights = False
    _has_backup_flag = False
    _features = _releases.features(_releases.NEWEST)
    _replicas = 1
    _ranks = 1
    _gpus: tuple[str, ...] = ()

    _group: Group | None = None  # the one that the ranks have joined, if no plugin knows it

    @abstractmethod
    def _call(self, operation: str, **fields: Any) -> Any: ...

    @abstractmethod
    def _flush_when_idle(self) -> None: ...

    @abstractmethod
    def _server_info(self, read: Callable[[Info], T]) -> T: ...

    @abstractmethod
    def _admits_requests(self) -> bool: ...

    @abstractmethod
    def _generate(self, read: Callable[[Any], T], **request: Any) -> T: ...

    def reports(self) -> list[dict[str, Any]]:
        """The plugin's report for each rank. The list is empty if the plugin is off."""
        return self._server_info(_traits.reports)

    def describe(self) -> Traits:
        def read(info: Info) -> Traits:
            self._features = _releases.features(_traits.release(info))
            self._replicas = _traits.replicas(info)
            self._has_backup_flag = info["enable_weights_cpu_backup"]
            return _traits.traits(info)

        traits = self._server_info(read)
        self._has_plugin, self._keeps_weights = traits.verifies, not traits.keep_obstacle
        self._gpus, self._ranks = traits.gpus, traits.ranks
        return traits

    def status(self) -> Status:
        admitting = self._admits_requests()
        if not self._has_plugin:
            return Status(admitting)

        def read(info: Info) -> Status:
            reports = _traits.reports(info)
            # An engine in an idle sleep takes its memory back by itself.
            by_request = [one["tags"] for one in reports if not one.get("in_idle_sleep")]
            weights = WeightsStatus.of([one["weights"] for one in reports])
            releasable = [tag for tag in TAGS if not (tag == "weights" and weights.shared)]
            return Status(
                admitting,
                frozenset(t for t in TAGS for one in by_request if one[t]["state"] == "paused"),
                weights,
                sum(one["tags"][tag]["size_bytes"] for one in reports for tag in releasable),
            )

        return self._server_info(read)

    def drain(self, abort: bool) -> None:
        # SGLang has no pause that lets requests finish, but a flush can wait for them.
        if not abort:
            self._flush_when_idle()
        self._call("pause_generation", mode="abort")
        self._flush_when_idle()

    def release(self, tags: Collection[Tag], keep_weights: bool) -> None:
        extra = []
        if "weights" in tags and not (keep_weights and self._keeps_weights):
            # The plugin then backs up what no push replaces, even without the backup flag.
            extra = [DISCARD_PARAMETERS]
        elif "weights" in tags and not self._has_backup_flag:
            extra = [_commands.KEEP_PARAMETERS]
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
        self._command("try_bucket", payloads=as_text(self._payloads(bucket)))

    def load(self, bucket: Bucket) -> None:
        operation, payloads = "update_weights_from_tensor", self._payloads(bucket)
        fields = self._bucket_fields(operation)
        if self._replicas > 1:
            self._command("load", payloads=as_text(payloads), fields=fields)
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

    def set_adapter(self, adapter: Adapter | None) -> None:
        if adapter is None:
            self._command("remove_adapter")
        else:
            self._command("set_adapter", **vars(adapter), ranks=self._ranks)

    def ask_ranks(self, question: dict[str, Any]) -> list[Any]:
        ticket = uuid.uuid4().hex
        try:
            self._command("answer", ticket=ticket, question=question, ranks=self._ranks)
            reports = self._server_info(_traits.reports_of_all_ranks)
        except NoAnswerError:
            raise
        except EngineError:
            self._command("forget", ticket=ticket)  # The other ranks may have answered.
            raise
        self._command("forget", ticket=ticket)
        if not reports:
            raise EngineError(
                "the later stages of a pipeline cannot answer while it is running requests. "
                "Try again when it is idle"
            )
        return [report["answers"][ticket] for report in reports]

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

    def _command(self, name: str, /, **arguments: Any) -> None:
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


def as_text(payloads: list[bytes]) -> list[str]:
    return [base64.b64encode(payload).decode() for payload in payloads]


def _completion(reply: Info, request: Request) -> Completion:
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
