"""The client of a vLLM server."""

from collections.abc import Callable, Mapping
from typing import Any

from tms_integrations._base.log import logger
from tms_integrations._engines.client.http import Server, StatusError, field, nothing
from tms_integrations._engines.client.protocol import Completion, Request, version_in
from tms_integrations.vllm._client.base import BaseClient, T
from tms_integrations.vllm._client.completions import finish_reason, sampling
from tms_integrations.vllm._client.setup import Setup

_STATUS = field("status", str)
_SUCCESS = field("success", bool)


class ServerClient(BaseClient):
    """A `vllm serve` in development mode."""

    def __init__(self, server: Server) -> None:
        self._server = server

    def _read_setup(self) -> Setup:
        version = self._server.get("/version", field("version", str))
        ranks = self._server.get("/get_world_size", field("world_size", int))

        def read(info: Any) -> Setup:
            config = info["vllm_config"]
            parallel, transfer = config["parallel_config"], config["weight_transfer_config"]
            replicas = parallel["data_parallel_size"]
            first, driven = 0, replicas
            if parallel["data_parallel_external_lb"] or parallel["data_parallel_hybrid_lb"]:
                first, driven = parallel["data_parallel_rank"], parallel["data_parallel_size_local"]
            return Setup(
                version=version,
                ranks=ranks // replicas * driven,
                first_rank=ranks // replicas * first,
                data_parallel=replicas > 1,
                sleep_mode=config["model_config"]["enable_sleep_mode"],
                transfer_backends=(transfer["backend"],) if transfer else (),
                takes_handles=info["vllm_env"]["VLLM_ALLOW_INSECURE_SERIALIZATION"],
                load_format=config["load_config"]["load_format"],
            )

        try:
            return self._server.get("/server_info", read, config_format="json")
        except StatusError as error:
            # The route also collects facts about the server's host, which can fail.
            logger.warning("cannot check how vLLM was started: %s", error)
            return Setup(version, ranks)

    def _is_sleeping(self) -> bool:
        return self._server.get("/is_sleeping", field("is_sleeping", bool))

    def drain(self, abort: bool) -> None:
        self._server.post("/pause", _STATUS, query={"mode": "abort" if abort else "wait"})

    def _sleep(self, level: int) -> None:
        self._server.post("/sleep", self._read_status, query={"level": level})

    def _wake(self, tags: list[str]) -> bool:
        return self._server.post("/wake_up", self._read_status, query={"tags": tags}) == "awake"

    def _read_status(self, reply: Any) -> str | None:
        read = _STATUS if self._features.reports_wake else nothing
        return read(reply)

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
        read = _SUCCESS if self._features.reports_cache_reset else nothing
        reset = self._server.post("/reset_prefix_cache", read, query={"reset_external": "true"})
        return reset is not False

    def generate(self, prompts: list[list[int]], request: Request) -> list[Completion]:
        def read(reply: Any) -> list[Completion]:
            choices = sorted(reply["choices"], key=lambda choice: choice["index"])
            return [_completion(choice, request) for choice in choices]

        extras = {"prompt": prompts, "return_token_ids": True}
        if self._features.labels_completions:
            extras["return_weight_versions"] = True
        return self._server.post("/v1/completions", read, sampling(request) | extras)


def _completion(choice: Mapping[str, Any], request: Request) -> Completion:
    token_ids, spans = list(choice["token_ids"] or ()), choice.get("weight_versions")
    return Completion(
        token_ids=token_ids,
        logprobs=list(choice["logprobs"]["token_logprobs"]) if token_ids else [],
        finish_reason=finish_reason(choice["finish_reason"]),
        weights_version=version_in(spans and spans[-1]["version"], request.weights_version),
    )
