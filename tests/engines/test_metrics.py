"""A worker's metrics, as the server's process reads them from prometheus_client's shared files."""

import pytest


@pytest.mark.cuda
def test_moves_and_failures_reach_another_process(run_python, tmp_path):
    prometheus = pytest.importorskip("prometheus_client")
    from prometheus_client.multiprocess import MultiProcessCollector

    shared = tmp_path / "metrics"
    shared.mkdir()
    script = """
        import contextlib, logging, os, torch
        from tms_integrations import errors, torch_memory_saver
        from tms_integrations._engines.plugin.idle import Admit, Idler
        from tms_integrations._engines.plugin.memory import EngineMemory, Release

        memory = EngineMemory("an engine", "dp0-rank0", logging.getLogger())
        with torch_memory_saver.region(tag='we"ights', device="cpu"):
            weights = torch.ones(4 << 20, dtype=torch.uint8)
        folder = os.environ["TMS_DISK_BACKUP_DIR"]
        os.environ["TMS_DISK_BACKUP_DIR"] = __file__ + "/folder"
        with contextlib.suppress(errors.BackupError):
            memory.release(Release({'we"ights': "disk"}))
        os.environ["TMS_DISK_BACKUP_DIR"] = folder
        memory.release(Release({'we"ights': "disk"}))
        memory.resume(['we"ights'])
        memory.release(Release({'we"ights': "disk"}))
        memory.report()

        idler = Idler("an engine", "dp0", logging.getLogger())
        idler.ready([])
        for _ in ("a sleep", "a wake"):
            assert idler.poll(busy=False)
            idler.done()
            idler.hold("a request")
        assert idler.poll(busy=False) == Admit(["a request"] * 2)
    """
    run_python(script, {"PROMETHEUS_MULTIPROC_DIR": shared, "TMS_IDLE_SLEEP": "0s"})
    registry = prometheus.CollectorRegistry()
    MultiProcessCollector(registry, str(shared))

    def value(name, **labels):
        return registry.get_sample_value(name, {"worker": "dp0-rank0", "tag": 'we"ights', **labels})

    assert value("tms_tag_paused") == 1
    assert value("tms_tag_size_bytes") >= 4 << 20
    assert value("tms_tag_bytes", place="gpu") == 0 < value("tms_tag_bytes", place="disk")
    assert value("tms_moves_total", move="pause") == 2
    assert value("tms_moves_total", move="resume") == 1
    assert value("tms_move_seconds_total", move="pause") >= value("tms_last_move_seconds") > 0
    assert value("tms_move_failures_total") == 1

    def idle(name):
        return registry.get_sample_value(f"tms_idle_{name}", {"worker": "dp0"})

    assert [idle(f"{name}_total") for name in ("sleeps", "wakes", "evictions")] == [1, 1, 0]
    assert (idle("depth"), idle("waiting_requests"), idle("waited_requests_total")) == (0, 0, 2)
    assert idle("wait_seconds_total") > 0
