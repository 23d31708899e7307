"""Real engines on a real GPU, each in a process of its own.

The tests with `multi_rank` in their names put the ranks on distinct GPUs if there are several.
"""

import json
import re
import subprocess
import sys

import pytest

from tests.conftest import ROOT, python_environment
from tests.engines import launch
from tests.rlhf import lora_scenario
from tests.rlhf.scenarios import SETTINGS

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]
ENGINES = ["sglang", "vllm"]
TWO_RANKS = [name for name in SETTINGS if name.endswith(("parallel", "pipeline"))]


def marked(names):
    return [pytest.param(name, marks=getattr(pytest.mark, name.split("_")[0])) for name in names]


def run(*command, env=None):
    """Prints the output as it comes, so that a hang leaves something to read."""
    lines = []
    with subprocess.Popen(
        [sys.executable, "-u", *command],
        env=python_environment(env),
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    assert process.returncode == 0
    return "".join(lines)


def passes(module, setting, folder):
    return "all scenarios passed" in run("-m", f"tests.rlhf.{module}", setting, str(folder))


@pytest.mark.parametrize("setting", marked(name for name in SETTINGS if name not in TWO_RANKS))
def test_scenarios(setting, tmp_path):
    assert passes("scenarios", setting, tmp_path)


@pytest.mark.parametrize("setting", marked(TWO_RANKS))
def test_multi_rank_scenarios(setting, tmp_path):
    assert passes("scenarios", setting, tmp_path)


@pytest.mark.parametrize("setting", marked(lora_scenario.SETTINGS))
def test_lora(setting, tmp_path):
    assert passes("lora_scenario", setting, tmp_path)


@pytest.mark.exclusive
@pytest.mark.parametrize("setting", marked(lora_scenario.LARGE))
def test_lora_on_a_32b_model_within_80_gb(setting, tmp_path):
    assert passes("lora_scenario", setting, tmp_path)


@pytest.mark.parametrize("engine", marked(ENGINES))
def test_multi_rank_nccl(engine, tmp_path):
    assert passes("nccl_scenario", engine, tmp_path)


@pytest.mark.parametrize("engine", marked(ENGINES))
def test_multi_rank_ray_example(engine, tmp_path):
    pytest.importorskip("ray")
    assert passes("ray_scenario", engine, tmp_path)


@pytest.mark.parametrize("engine", marked(ENGINES))
def test_an_engines_own_ray_workers_get_the_plugin_and_its_settings(engine, tmp_path):
    pytest.importorskip("ray")
    assert passes("ray_workers_scenario", engine, tmp_path)


@pytest.mark.parametrize("engine", marked(ENGINES))
def test_the_example_learns_in_flat_memory(engine, tmp_path):
    if engine == "sglang":
        env = launch.sglang_environment(tmp_path)
        args = launch.SGLANG_ARGS | {
            "max_running_requests": 128,
            "enable_weights_cpu_backup": False,
        }
    else:
        env, args = launch.vllm_environment(), launch.VLLM_ARGS | {"max_num_seqs": 64}
    options = ["--engine", engine, "--model", "random", "--engine-args", json.dumps(args)]
    output = run("examples/colocated_rl.py", *options, env=env)

    rows = re.findall(r"reward (\S+) +logprob gap (\S+) +GPU (\d+) MiB", output)
    rewards, gaps, memory = ([float(row[i]) for row in rows] for i in range(3))
    assert len(rows) == 15
    assert rewards[0] < 0.2 and rewards[-1] > 0.6
    assert max(gaps) < 0.03
    assert min(memory) > 0 and max(memory[2:]) - min(memory[2:]) <= 32
