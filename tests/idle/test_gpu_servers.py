"""The scenario with three servers of the installed engine. Run it by itself to mix the engines."""

import sys

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.exclusive, pytest.mark.timeout(900)]


@pytest.mark.parametrize(
    "engine", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("sglang", "vllm")]
)
def test_three_servers_take_turns_and_one_is_killed(engine, tmp_path):
    from tests.idle import scenario

    scenario.run([(engine, sys.executable)] * 3, tmp_path)
