"""DDP and FSDP2, with two real ranks."""

from tests.offload import sharded


def test_ddp_and_fsdp2(run_python, computing):
    code = f"""
        from tests.offload import ranks, sharded
        if __name__ == "__main__":
            ranks.run(sharded.check_all, "{computing}")
    """
    result = run_python(code, {"CUDA_VISIBLE_DEVICES": ""} if computing == "cpu" else {})
    assert result.stdout.count(f"checked {len(sharded.CASES)}") == 2
    assert "not paused" not in result.stderr
