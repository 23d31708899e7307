"""The flag and the keyword, in the real vLLM's parser and classes."""

import dataclasses
from unittest import mock

import pytest

from tests.engines import launch
from tms_integrations.errors import MemorySaverError
from tms_integrations.vllm._idle.launch import LaunchHooks
from tms_integrations.vllm._releases import Features

pytestmark = pytest.mark.vllm

FIELDS = ("enable_sleep_mode", "sleep_mode_offload_cudagraph", "enable_extensible_kv_cache")


@pytest.fixture(scope="module")
def arg_utils():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in launch.vllm_environment().items():
            patch.setenv(name, value)
        from vllm.engine import arg_utils
        from vllm.platforms import current_platform
        from vllm.plugins import load_general_plugins

        load_general_plugins()
        # The parser's defaults need a device type, which a machine without a GPU lacks.
        patch.setattr(current_platform, "device_type", "cuda")
        yield arg_utils


@pytest.fixture
def parse(arg_utils):
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = arg_utils.AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.format_help()

    def parse(*words):
        parsed = parser.parse_args(list(words))
        return tuple(getattr(parsed, name) for name in FIELDS)

    return parse


def test_the_flag_as_people_type_it(parse, tmp_path):
    assert parse() == (False, False, None)
    assert parse("--enable-sleep-mode") == (True, False, None)
    assert parse("--enable-memory-saver") == parse("--enable_memory_saver") == (True, True, False)
    assert parse("--enable-memory-saver", "--no-enable-memory-saver") == (False, False, None)
    assert parse("--enable-sleep-mode", "--no-enable-memory-saver") == (True, False, None)


def test_a_field_that_the_user_sets_wins(parse):
    assert parse("--enable-extensible-kv-cache", "--enable-memory-saver") == (True, True, True)
    words = ("--enable-memory-saver", "--no-sleep-mode-offload-cudagraph")
    assert parse(*words) == (True, False, False)


@pytest.mark.parametrize("kind", ["EngineArgs", "AsyncEngineArgs"])
def test_the_keyword(arg_utils, tmp_path, kind):
    def make(**keywords):
        return getattr(arg_utils, kind)(model=str(tmp_path), **keywords)

    def fields(**keywords):
        return tuple(getattr(make(**keywords), name) for name in FIELDS)

    assert fields(enable_memory_saver=True) == (True, True, False)
    assert fields(enable_memory_saver=False) == fields() == (False, False, None)
    assert fields(enable_memory_saver=True, enable_extensible_kv_cache=True) == (True, True, True)
    assert dataclasses.replace(make(enable_memory_saver=True), seed=3).enable_sleep_mode
    with pytest.raises(ValueError, match="enable_sleep_mode=False"):
        make(enable_memory_saver=True, enable_sleep_mode=False)
    with pytest.raises(TypeError, match="enable_memory_saver"):
        make(enable_memory_saver="false")


def test_idling_makes_the_flag_the_default(arg_utils, request, monkeypatch, tmp_path):
    monkeypatch.setenv("TMS_IDLE_SLEEP", "30s")
    parse = request.getfixturevalue("parse")
    assert parse() == (True, True, False)
    assert parse("--enable-extensible-kv-cache") == (True, True, True)
    assert parse("--no-enable-memory-saver") == (False, False, None)
    assert arg_utils.EngineArgs(model=str(tmp_path)).enable_sleep_mode
    assert not arg_utils.EngineArgs(str(tmp_path), enable_memory_saver=False).enable_sleep_mode


@pytest.mark.parametrize(
    ("parallel", "connector", "reason"),
    [
        ({"data_parallel_size": 2}, None, "mixture of experts"),
        ({"distributed_executor_backend": "ray"}, None, "on Ray"),
        ({"nnodes": 2, "tensor_parallel_size": 2}, None, "several hosts"),
        ({}, "any", "KV connector"),
    ],
)
def test_an_engine_that_cannot_idle_does_not_start(arg_utils, parallel, connector, reason):
    from vllm.config import ParallelConfig

    config = mock.Mock(parallel_config=ParallelConfig(), kv_transfer_config=connector)
    vars(config.parallel_config).update(parallel)
    hooks, start = LaunchHooks(lambda _: True, Features((0, 34)), mock.Mock()), mock.Mock()
    with pytest.raises(MemorySaverError, match=f"TMS_IDLE_SLEEP cannot work with .*{reason}"):
        hooks.start(start, None, config)
    assert not start.called


def test_llm_takes_the_keyword_in_a_script_that_never_imports_us(run_python, tmp_path):
    script = f"""
        import sys
        from unittest import mock
        from vllm import LLM

        class Stop(Exception):
            pass

        with mock.patch("vllm.entrypoints.llm.LLMEngine.from_engine_args", side_effect=Stop) as new:
            try:
                LLM({str(tmp_path)!r}, enable_memory_saver=True)
            except Stop:
                args = new.call_args.kwargs["engine_args"]
        print([getattr(args, name) for name in {FIELDS!r}])
        assert not [f for f in sys.meta_path if type(f).__module__.startswith("tms_integrations")]
        assert "libtmsi" not in open("/proc/self/maps").read()
    """
    assert "[True, True, False]" in run_python(script, launch.vllm_environment(), fresh=True).stdout
