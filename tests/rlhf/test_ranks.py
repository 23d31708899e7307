"""`Rollout` and the plugins on two ranks that are real processes, without a GPU.

Real: each engine's front end, its handlers, its Llama and loaders, its gloo groups, and CUDA IPC
over the fake driver. Stood in for: the sockets to the ranks, the loop, and the forward pass.
"""

import collections
import contextlib
import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.engines import launch
from tests.engines.ranks import llama
from tests.engines.ranks.llama import PART, WHOLE, weights
from tests.engines.ranks.pool import Pool, ask
from tests.rlhf import test_real_sglang, test_real_vllm
from tms_integrations.rlhf import Rollout, RolloutError

pytestmark = pytest.mark.fake

LAYOUTS = {
    "sglang-tensor": {"tp": 2, "pp": 1},
    "sglang-pipeline": {"tp": 1, "pp": 2},
    "vllm-tensor-direct": {"tp": 2, "pp": 1, "mode": "direct"},
    "vllm-pipeline-layerwise": {"tp": 1, "pp": 2, "mode": "layerwise"},
}


class SGLangFront:
    """The real `Engine` and tokenizer manager."""

    def __init__(self, ranks, layout, stack):
        with mock.patch("torch.cuda.is_available", return_value=False):
            from sglang.srt import runtime_context
            from sglang.srt.plugins import load_plugins
            from sglang.srt.server_args import ServerArgs

            load_plugins()
            args = ServerArgs(model_path="dummy", tp_size=layout["tp"], pp_size=layout["pp"])
            runtime_context.publish(args, role="test")
            stack.callback(runtime_context.reset_context)
            self.manager = test_real_sglang.make_manager(args, self._receive)
            self.engine = test_real_sglang.make_engine(self.manager, stack)
        self._ranks = ranks
        self._stages = [ranks] if layout["pp"] == 1 else [[rank] for rank in ranks]

    def _receive(self, request):
        from sglang.srt.managers import io_struct

        wire = io_struct.msgpack_encode(request)
        for stage in self._stages:
            wire = ask(stage, "ingest", wire)[0]
        reply = io_struct.msgpack_decode(ask(self._ranks, "end_iteration")[0])
        test_real_sglang.answer(self.manager, reply)

    def drop_and_wake(self):
        self.engine.release_memory_occupation(["weights", "discard_parameters"])
        self.engine.resume_memory_occupation()

    def reload(self, folder):
        assert self.engine.update_weights_from_disk(folder, "safetensors")[0]

    def reports(self):
        states = self.engine.loop.run_until_complete(self.manager.get_internal_state())
        return states[0]["memory_saver"]["ranks"]


class VllmFront:
    """The real `LLM`, engine core and multiprocess executor."""

    def __init__(self, ranks, layout, stack):
        from vllm.platforms import PlatformEnum, current_platform
        from vllm.plugins import load_general_plugins
        from vllm.v1.executor.multiproc_executor import MultiprocExecutor

        load_general_plugins()
        stack.enter_context(mock.patch.object(current_platform, "_enum", PlatformEnum.CUDA))
        stack.enter_context(mock.patch.dict("os.environ", VLLM_ALLOW_INSECURE_SERIALIZATION="1"))
        config = SimpleNamespace(
            parallel_config=SimpleNamespace(
                world_size=2,
                distributed_executor_backend="mp",
                enable_fault_tolerance=False,
                data_parallel_index=0,
                data_parallel_size=1,
            ),
            model_config=SimpleNamespace(enable_sleep_mode=True),
            weight_transfer_config=SimpleNamespace(backend="ipc"),
            load_config=SimpleNamespace(load_format="auto"),
        )
        executor = test_real_vllm.bare(
            MultiprocExecutor,
            vllm_config=config,
            model_config=config.model_config,
            parallel_config=config.parallel_config,
            sleeping_tags=set(),
            is_failed=False,
            futures_queue=collections.deque(),
            rpc_broadcast_mq=SimpleNamespace(
                enqueue=lambda request: [rank.send("rpc", request) for rank in ranks]
            ),
            response_mqs=[SimpleNamespace(dequeue=lambda timeout, r=r: r.receive()) for r in ranks],
        )
        self.engine = test_real_vllm.make_llm(config, test_real_vllm.make_core(executor))

    def drop_and_wake(self):
        self.engine.collective_rpc("memory_saver_command", args=("expect_push",))
        self.engine.sleep(2)
        self.engine.wake_up()

    def reload(self, folder):
        self.engine.collective_rpc("reload_weights", kwargs={"weights_path": folder})

    def reports(self):
        return self.engine.collective_rpc("memory_saver_stats")


@pytest.fixture(scope="module")
def pools(tmp_path_factory):
    started = {}

    def pool(engine):
        if engine not in started:
            folder = tmp_path_factory.mktemp("ranks")
            (folder / "model").mkdir()
            (folder / "model" / "config.json").write_text(json.dumps(llama.CONFIG))
            env = launch.vllm_environment() | {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
            started[engine] = Pool(
                engine, folder, env | {"SGLANG_HOST_IP": "127.0.0.1", "TMS_RESUME_TIMEOUT": 0}
            )
        return started[engine]

    yield pool
    for each in started.values():
        each.close()


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=getattr(pytest.mark, name.split("-")[0])) for name in LAYOUTS],
)
def running(request, pools):
    engine, layout = request.param.split("-")[0], LAYOUTS[request.param]
    ranks = pools(engine).start(**layout)
    with contextlib.ExitStack() as stack:
        for rank in ranks:
            stack.callback(rank.close)
        front = {"sglang": SGLangFront, "vllm": VllmFront}[engine](ranks, layout, stack)
        front.ranks, front.layout = ranks, layout
        yield front


@pytest.fixture
def front(running):
    """Each test starts with version 0, and a whole push has to work after it."""
    yield running
    rollout = connect(running)
    rollout.update_weights(weights(0))
    rollout.resume_memory_occupation()
    expect(running, 0)
    ask(running.ranks, "new_warnings")


@pytest.fixture(params=["ipc", "disk"])
def rollout(request, front, tmp_path):
    return connect(front, transport=request.param, checkpoint_dir=tmp_path)


def connect(front, **options):
    return Rollout(front.engine, bucket_size="96KiB", **options)


def expect(front, version):
    assert ask(front.ranks, "holds", version) == [True, True]
    assert ask(front.ranks, "has_its_draft") == [True, True]
    assert connect(front).states[0].serving
    assert not any(rank.has_unread_reply() for rank in front.ranks)


def without(name):
    return {key: tensor for key, tensor in weights(1).items() if key != name}


def prefixed(tensors):
    return {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}


def breaking_half_way():
    yield from list(weights(2).items())[:13]  # It stops inside the second layer's fused qkv.
    raise OSError


def test_a_step_swaps_the_weights_and_counts_a_version(front, rollout, warned):
    versions = {report["weights"]["version"] for report in front.reports()}
    with rollout.step(weights(1)):
        assert all(report["weights"]["undefined"] for report in front.reports())
    expect(front, 1)
    assert {report["weights"]["version"] - 1 for report in front.reports()} == versions
    assert [text for text in warned() if "pushed" in text] == []


def test_a_dry_run_of_the_loader_finds_each_ranks_share_and_changes_nothing(front):
    first, second = ask(front.ranks, "placement")
    if front.layout["pp"] == 2:
        assert first.keys() & second.keys() <= {"lm_head.weight"}  # SGLang has it on each stage.
        assert first | second == dict.fromkeys(llama.SHAPES, "whole")
    else:
        expected = {name: "whole" if "norm" in name else "in part" for name in llama.SHAPES}
        assert first == second == expected
    expect(front, 0)


BAD_PUSHES = {
    "three tensors": (dict(list(weights(1).items())[:3]), r"leaves 1\d parameters undefined"),
    "a missing part": (without(PART), r"leaves 1 parameters undefined.*layers\.1\.self_attn\.qkv"),
    "a missing norm": (without("model.norm.weight"), r"leaves 1 param.*model\.norm\.weight"),
    "prefixed names": (prefixed(weights(1)), "none of the 21 pushed tensors was loaded: base_m"),
    "a wrong shape": (weights(1) | {"model.norm.weight": torch.ones(7)}, r"\[7\]"),
}


@pytest.mark.parametrize(
    ("rollout", "fault"),
    [
        *(("ipc", fault) for fault in BAD_PUSHES),
        ("disk", "a missing part"),
        ("disk", "a wrong shape"),
    ],
    indirect=["rollout"],
)
def test_a_bad_push_keeps_the_engine_out_of_service_until_its_retry(front, rollout, fault):
    tensors, message = BAD_PUSHES[fault]
    with pytest.raises(RolloutError, match=message), rollout.step(tensors):
        pass
    with pytest.raises(RolloutError, match=message):
        rollout.update_weights(tensors)
    for state in (*rollout.states, *connect(front).states):
        assert not state.serving and not state.weights_valid
    rollout.update_weights(weights(2))
    rollout.resume_memory_occupation()
    expect(front, 2)


def test_a_partial_push_onto_kept_weights_changes_only_its_tensors(front, rollout):
    rollout.update_weights({WHOLE: weights(1)[WHOLE]})
    expect(front, WHOLE)
    rollout.update_weights(weights(0))
    if front.layout.get("mode") == "layerwise":  # vLLM puts zeros in the other parts.
        with pytest.raises(RolloutError, match=r"1 parameters undefined.*qkv_proj"):
            rollout.update_weights({PART: weights(1)[PART]})
    else:
        rollout.update_weights({PART: weights(1)[PART]})
        expect(front, PART)


def test_unused_names_are_a_warning_or_an_error(front, rollout, warned):
    adapter = {"base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight": torch.ones(4, 64)}
    with pytest.raises(RolloutError, match="none of the 1 pushed") as caught:
        rollout.update_weights(adapter)
    assert caught.value.states[0].weights_valid
    rollout.update_weights(adapter | weights(1))
    expect(front, 1)
    (warning,) = [text for text in warned() if "pushed" in text]
    assert "1 pushed tensors were not loaded: base_model" in warning
    with pytest.raises(RolloutError, match="lora_A"):
        connect(front, strict=True).update_weights(weights(2) | adapter)


@pytest.mark.parametrize("dies", [False, True])
def test_a_push_that_stops_half_way_can_be_made_again_but_not_continued(front, dies):
    first = Rollout(front.engine, bucket_size="16KiB")
    if dies:
        first._replicas[0].client.cancel_update = lambda: None
    with pytest.raises(OSError):
        first.update_weights(breaking_half_way())
    second = connect(front)
    assert not second.states[0].weights_valid
    with pytest.raises(RolloutError, match="that a failed push has overwritten"):
        second.update_weights(list(weights(2).items())[12:])
    with second.step(weights(1)):
        pass
    expect(front, 1)


@pytest.mark.parametrize("refusing", [0, 1])
def test_no_rank_unmaps_anything_if_one_has_no_room_for_its_backup(front, refusing):
    rollout, pauses = connect(front), ask(front.ranks, "pauses")
    ask([front.ranks[refusing]], "refuse_backups", True)
    try:
        with pytest.raises(RolloutError, match="BackupError") as caught, rollout.step(weights(1)):
            pytest.fail("the block ran")
    finally:
        ask([front.ranks[refusing]], "refuse_backups", False)
    assert ask(front.ranks, "pauses") == pauses
    assert caught.value.states[0].weights_valid and not caught.value.states[0].released
    rollout.resume_memory_occupation()
    expect(front, 0)


@pytest.mark.parametrize("full", [0, 1])
def test_a_resume_that_fails_on_one_rank_is_undone_on_the_other(front, full):
    rollout = connect(front)
    rollout.release_memory_occupation()
    ask([front.ranks[full]], "fill_gpu", True)
    try:
        with pytest.raises(RolloutError, match="free"):
            rollout.resume_memory_occupation()
    finally:
        ask([front.ranks[full]], "fill_gpu", False)
    assert ask(front.ranks, "is_released") == [True, True]
    rollout.resume_memory_occupation()
    expect(front, 0)


def test_a_busy_last_rank_keeps_the_first_from_releasing(front):
    if not isinstance(front, SGLangFront):
        pytest.skip("vLLM's workers hold no requests")
    ask(front.ranks[1:], "set_busy", True)
    with pytest.raises(RuntimeError, match="still running"):
        front.engine.release_memory_occupation()
    ask(front.ranks[1:], "set_busy", False)
    assert ask(front.ranks, "is_released") == [False, False]
    expect(front, 0)


def test_the_first_stage_of_a_busy_pipeline_waits_for_no_other(front):
    if not (isinstance(front, SGLangFront) and front.layout["pp"] > 1):
        pytest.skip("only SGLang's stages run a request one after another")
    from sglang.srt.managers import io_struct

    ask(front.ranks, "set_busy", True)
    wire = io_struct.msgpack_encode(io_struct.GetInternalStateReq())
    for index, stage in enumerate(front.ranks):
        (wire,) = ask([stage], "ingest", wire)
        state = io_struct.msgpack_decode(*ask([stage], "end_iteration")).internal_state
        assert [rank["worker"] for rank in state["memory_saver"]["ranks"]] == [f"dp0-rank{index}"]
    ask(front.ranks, "set_busy", False)


def test_the_engines_own_routes_get_the_same_knowledge(front, tmp_path):
    from safetensors.torch import save_file

    def undefined():
        return {name for report in front.reports() for name in report["weights"]["undefined"]}

    def warnings_of_a_forward_pass():
        ask(front.ranks, "forward")
        return [w for each in ask(front.ranks, "new_warnings") for w in each if "serving" in w]

    front.drop_and_wake()
    assert len(undefined()) == 15
    assert all("parameters are undefined" in report["table"] for report in front.reports())
    assert len(warnings_of_a_forward_pass()) == 2 and not warnings_of_a_forward_pass()
    assert not connect(front).states[0].serving

    save_file(weights(1), tmp_path / "model.safetensors")
    front.reload(str(tmp_path))
    assert not undefined() and not warnings_of_a_forward_pass()

    front.drop_and_wake()
    ask(front.ranks, "load_directly", 2)  # as a trainer in the engine's process does
    assert not warnings_of_a_forward_pass() and not undefined()
    ask(front.ranks, "learn")  # SGLang's own reload has rightly gone to the draft as well.
