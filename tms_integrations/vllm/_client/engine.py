"""The client of a `vllm.LLM` in this process."""

from collections.abc import Callable
from typing import Any

from tms_integrations._engines.client.protocol import Completion, Request, version_in
from tms_integrations.vllm import _SUPPORT
from tms_integrations.vllm._client.base import BaseClient, T
from tms_integrations.vllm._client.completions import finish_reason, sampling
from tms_integrations.vllm._client.setup import Setup


class EngineClient(BaseClient):
    """A `vllm.LLM` in this process."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._core_is_here = hasattr(llm.llm_engine.engine_core, "engine_core")

    def _read_setup(self) -> Setup:
        from vllm import envs

        config = self._llm.llm_engine.vllm_config
        parallel, transfer = config.parallel_config, config.weight_transfer_config
        # Under an external launcher, each process has its own LLM with one worker.
        alone = parallel.distributed_executor_backend == "external_launcher"
        first_rank = parallel.data_parallel_index * parallel.world_size
        return Setup(
            version=_SUPPORT.installed_version(),
            ranks=1 if alone else parallel.world_size,
            first_rank=first_rank + (parallel.rank if alone else 0),
            data_parallel=parallel.data_parallel_size > 1,
            sleep_mode=config.model_config.enable_sleep_mode,
            transfer_backends=(transfer.backend,) if transfer else (),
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
            SamplingParams(**sampling(request)),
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
                    finish_reason=finish_reason(output.finish_reason),
                    weights_version=version_in(
                        spans and spans[-1].version, request.weights_version
                    ),
                )
            )
        return completions
