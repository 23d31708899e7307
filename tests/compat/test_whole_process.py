"""The hook under our own API, and what upstream cannot do."""

import sys

import pytest

from tests.compat import launch
from tests.compat.launch import WHOLE_PROCESS

pytestmark = pytest.mark.cuda

IMPORTS = """if True:
        import pytest, torch
        from tests.compat.probes import MIB, RawBuffer, frees, same
        from tests.support import noise
        from tms_integrations import MemorySaverError, OutOfMemoryError, torch_memory_saver as saver
        data = noise(64 * MIB)
"""


@pytest.fixture
def run(run_python):
    def run(code, env=WHOLE_PROCESS):
        return run_python(IMPORTS + code, {**launch.hook_variables(), **env})

    return run


def test_without_the_variable_only_regions_are_managed(run):
    run(
        """
        saver.hook_mode = "preload"
        outside, raw_outside = data.cuda(), RawBuffer(64 * MIB).write(data)
        with saver.region("kept", enable_cpu_backup=True):
            inside, raw_inside = data.cuda(), RawBuffer(64 * MIB).write(data)
        with frees(128):
            saver.pause()
        assert same(outside, data) and torch.equal(raw_outside.read(), data)
        saver.resume()
        assert same(inside, data) and torch.equal(raw_inside.read(), data)
        """,
        {},
    )


def test_preload_mode_without_the_hook_says_how_to_get_it(run):
    result = run(
        """
        saver.hook_mode = "preload"
        with saver.region():
            tensor = data.cuda()
        with frees(64):
            saver.pause()
        """,
        {"LD_PRELOAD": None},
    )
    assert "configure_subprocess()" in result.stderr


def test_whole_process_mode_without_the_hook_is_refused(run):
    run(
        """
        tensor = data.cuda()
        with pytest.raises(MemorySaverError, match="TMS_INIT_ENABLE"):
            saver.pause()
        """,
        {**WHOLE_PROCESS, "LD_PRELOAD": None},
    )


def test_a_first_cuda_call_on_a_new_thread_may_be_cuda_malloc(run):
    run("""
        from concurrent.futures import ThreadPoolExecutor

        buffers = []
        for _ in range(2):
            with ThreadPoolExecutor(1) as thread:
                buffers.append(thread.submit(RawBuffer, 64 * MIB).result().write(data))
        assert saver.stats()["default"].size_bytes == 128 * MIB
        saver.pause()
        saver.resume()
        assert all(torch.equal(buffer.read(), data) for buffer in buffers)
        """)


def test_the_autograd_thread_is_covered(run):
    run("""
        import threading

        class Allocates(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x.clone())

            @staticmethod
            def backward(context, gradient):
                made[threading.get_ident()] = data.cuda()
                return gradient

        made = {}
        x = torch.ones(4).cuda().requires_grad_()
        Allocates.apply(x).backward(torch.ones(4).cuda())
        assert threading.get_ident() not in made
        saver.pause()
        assert torch.equal(saver.get_cpu_backup(*made.values()), data)
        """)


def test_odd_raw_calls_behave_as_in_cuda(run):
    run("""
        torch.cuda.synchronize()
        RawBuffer(0).free()
        with pytest.raises(MemoryError, match="returned 2$"):
            RawBuffer(2**50)
        small = [RawBuffer(size).write(noise(size)) for size in (1, 6912, 2 * MIB + 1)]
        assert all(buffer.pointer.value % 256 == 0 for buffer in small)
        saver.pause()
        saver.resume()
        for buffer in small:
            assert torch.equal(buffer.read(), noise(buffer.nbytes))
            buffer.free()
        assert saver.stats()["default"].device_bytes == 0
        """)


def test_torch_running_out_of_memory_is_an_ordinary_error(run):
    run("""
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**42, dtype=torch.uint8, device="cuda")
        assert same(data.cuda(), data)
        """)


def test_memory_allocated_during_a_pause_survives_the_resume_and_joins_the_next_pause(run):
    run("""
        old = data.cuda()
        saver.pause()
        new = RawBuffer(64 * MIB).write(data)
        saver.resume()
        assert same(old, data) and torch.equal(new.read(), data)
        with frees(128):
            saver.pause()
        saver.resume()
        assert torch.equal(new.read(), data)
        """)


def test_regions_graphs_and_disable_nest(run):
    run("""
        graph, source = torch.cuda.CUDAGraph(), data.cuda()
        with saver.region("outer", enable_cpu_backup=True):
            with saver.disable():
                ordinary, raw_ordinary = data.cuda(), RawBuffer(64 * MIB).write(data)
                with saver.region("inner"):
                    inner = data.cuda()
            outer = data.cuda()
        with saver.cuda_graph(graph):
            result = source.clone()
        for tag in ("outer", "inner", "cuda_graph", "default"):
            with frees(64):
                saver.pause(tag)
        assert same(ordinary, data) and torch.equal(raw_ordinary.read(), data)
        saver.resume()
        graph.replay()
        assert same(result, data) and same(outer, data)
        """)


def test_exit_while_paused_is_quiet(run):
    result = run("""
        tensor, raw = data.cuda(), RawBuffer(MIB)
        saver.pause()
        """)
    assert (result.stdout, result.stderr) == ("", "")


@pytest.mark.parametrize("typed", ["true", " On ", "Yes"])
def test_the_hook_reads_its_variables_as_people_type_them(run, typed):
    run(
        """
        tensor = data.cuda()
        saver.pause()
        assert torch.equal(saver.get_cpu_backup(tensor), data)
        """,
        dict.fromkeys(WHOLE_PROCESS, typed),
    )


@pytest.mark.parametrize("variable", WHOLE_PROCESS)
def test_a_misspelt_value_stops_the_pause(run, variable):
    run(
        f"""
        tensor = data.cuda()
        with pytest.raises(ValueError, match="{variable}"):
            saver.pause()
        assert same(tensor, data)
        """,
        {**WHOLE_PROCESS, variable: "yse"},
    )


# Each is the code to run and the variables to set.
EXPANDABLE = {
    "PYTORCH_ALLOC_CONF": ("", {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}),
    "PYTORCH_CUDA_ALLOC_CONF": ("", {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments: True"}),
    "at run time": ("torch._C._accelerator_setAllocatorSettings('expandable_segments:True')", {}),
}


@pytest.mark.parametrize("way", EXPANDABLE)
def test_expandable_segments_do_not_disturb_regions(run, way):
    switch, env = EXPANDABLE[way]
    run(
        f"""
        {switch}
        with saver.region(enable_cpu_backup=True):
            tensor = data.cuda()
        with frees(64):
            saver.pause()
        saver.resume()
        assert same(tensor, data)
        """,
        env,
    )


@pytest.mark.parametrize("way", EXPANDABLE)
def test_expandable_segments_are_refused_in_whole_process_mode(run, way):
    switch, env = EXPANDABLE[way]
    run(
        f"""
        {switch}
        tensor = data.cuda()
        with pytest.raises(MemorySaverError, match="expandable"):
            saver.pause()
        assert same(tensor, data)
        """,
        {**WHOLE_PROCESS, **env},
    )


def test_expandable_segments_are_refused_until_the_last_one_is_gone(run):
    run("""
        ordinary = data.cuda()
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        expandable = data.cuda()
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
        with pytest.raises(MemorySaverError, match="expandable"):
            saver.pause()
        del expandable
        torch.cuda.empty_cache()
        with frees(64):
            saver.pause()
        saver.resume()
        assert same(ordinary, data)
        """)


@pytest.mark.parametrize("env", [WHOLE_PROCESS, {"LD_PRELOAD": None}], ids=["hook", "no hook"])
def test_ipc_takes_a_managed_tensor_and_a_copy_made_in_disable(run, env):
    run(
        """
        import hashlib
        from benchmarks.reader import Reader

        reader = Reader()
        with saver.region(enable_cpu_backup=True):
            managed = data.cuda()
        expected = hashlib.sha256(data.numpy()).hexdigest()
        assert reader.digest(managed) == expected
        saver.pause()
        with saver.disable():
            staged = saver.get_cpu_backup(managed).cuda()
        assert reader.digest(staged) == expected
        reader.close()
        """,
        env,
    )


@pytest.mark.parametrize("first", ["torch", "preload"])
def test_hook_mode_may_be_set_at_any_time_and_graphs_pause_in_both(run, first):
    run(
        f"""
        source = data.cuda()
        for mode in ("{first}", "preload", "torch"):
            saver.hook_mode = mode
            assert saver.hook_mode == mode
            graph = torch.cuda.CUDAGraph()
            with saver.cuda_graph(graph, tag=mode):
                result = source.clone()
            torch.cuda.empty_cache()
            saver.pause(mode)
            assert saver.stats()[mode].device_bytes == 0 < saver.stats()[mode].size_bytes
            saver.resume(mode)
            graph.replay()
            assert same(result, data)
        """,
        {},
    )


def test_overlay_graphs_pause_with_no_hook_at_all():
    command = [sys.executable, "-m", "tests.compat.scripts.graphs", "torch"]
    launch.run(command, launch.overlay_variables())


def test_megatrons_hook_mode_leaves_whole_process_mode_on(run):
    run(
        """
        from torch_memory_saver import torch_memory_saver as overlay

        overlay.hook_mode = "torch"
        early = data.cuda()
        with overlay.region(tag="kv_cache"):
            raw = RawBuffer(64 * MIB)
        overlay.hook_mode = "torch"
        late = data.cuda()
        with frees(192):
            overlay.pause()
        overlay.resume()
        assert same(early, data) and same(late, data)
        """,
        {**WHOLE_PROCESS, **launch.overlay_variables(preload=True)},
    )


@pytest.mark.fake
def test_the_mmap_backend_pins_nothing_and_other_tags_still_do(run):
    run(
        """
        from tests import fake_cuda
        from torch_memory_saver import torch_memory_saver as overlay

        def pinned_by_pausing(tag):
            before = fake_cuda.driver().counter("pinned_bytes")
            overlay.pause(tag)
            return (fake_cuda.driver().counter("pinned_bytes") - before) // MIB

        tensors = []
        for tag, backend in (("warm-up", "mmap"), ("a", None), ("b", "pinned"), ("c", "mmap")):
            with overlay.region(tag, enable_cpu_backup=True, cpu_backup_backend=backend):
                tensors.append(data.cuda())
        overlay.pause("warm-up")
        assert pinned_by_pausing("a") == 0
        assert pinned_by_pausing("b") >= 64
        assert pinned_by_pausing("c") == 0
        overlay.resume()
        assert all(same(tensor, data) for tensor in tensors)
        """,
        {"TMS_INIT_CPU_BACKUP_BACKEND": " MMAP ", **launch.overlay_variables(preload=True)},
    )


def test_a_paused_process_can_go_on_making_tensors_and_multiplying(run):
    run("""
        from concurrent.futures import ThreadPoolExecutor
        from tests.support import is_mapped, real_gpu

        norm, x, doomed = data[:1000].cuda(), torch.ones(64, 64).cuda(), data.cuda()
        x @ x  # before the saver's first call, so its workspace is in the tag
        made = []
        for turn in range(2):
            saver.pause()
            assert not any(map(is_mapped, [norm, *made]))
            doomed = None  # its block is in torch's cache now, and unmapped
            with ThreadPoolExecutor(1) as thread:
                made += [data[:200].cuda(), data.cuda(), thread.submit(data[:200].cuda).result()]
            assert all(map(is_mapped, made[-3:]))
            with saver.disable():
                y = torch.ones(64, 64).cuda()
                product = (y @ y).cpu()
            assert saver.stats().untagged_bytes > 8 * MIB, "the workspace is not outside the tag"
            assert not real_gpu() or product.sum() == 64**3
            saver.resume()
            assert all(same(one, data[: len(one)]) for one in [norm, *made])
        """)


def test_a_pause_does_not_read_torchs_memory_history(run):
    run("""
        tensor, asked = data.cuda(), []
        torch.cuda.memory._record_memory_history(stacks="python")
        snapshot = torch._C._cuda_memorySnapshot
        torch._C._cuda_memorySnapshot = lambda *what: asked.append(snapshot(*what)) or asked[-1]
        torch.empty(256, device="cuda")
        saver.pause()
        assert asked and not any(any(one["device_traces"]) for one in asked)
        assert any(torch.cuda.memory._snapshot()["device_traces"])
        """)


def test_upstreams_c_functions_work(run, tmp_path):
    run(f"""
        import ctypes
        from tests.support import backup_files

        c = ctypes.CDLL(None)
        c.tms_get_current_tag.restype = c.tms_get_cpu_backup_backend.restype = ctypes.c_char_p
        c.tms_get_cpu_backup_pointer.restype = ctypes.c_void_p
        backups = "enable_cpu_backup", "enable_disk_backup", "retain_cpu_backup"
        for name in "interesting_region", *backups:
            getattr(c, "tms_get_" + name).restype = ctypes.c_bool
            for value in False, True:
                getattr(c, "tms_set_" + name)(value)
                assert getattr(c, "tms_get_" + name)() is value
        c.tms_set_current_tag(b"disk")
        c.tms_set_disk_backup_dir({bytes(tmp_path / "new")!r})
        on_disk = RawBuffer(64 * MIB).write(data)
        c.tms_set_current_tag(b"host"), c.tms_set_enable_cpu_backup(True)
        c.tms_set_cpu_backup_backend(b"mmap")
        assert (c.tms_get_current_tag(), c.tms_get_cpu_backup_backend()) == (b"host", b"mmap")
        on_host = RawBuffer(64 * MIB).write(data)
        with frees(128):
            assert c.tms_pause(b"disk") == c.tms_pause(None) == 0
        assert backup_files({str(tmp_path / "new")!r}) and saver.stats()["host"].host_bytes
        for buffer in on_disk, on_host:
            backup = c.tms_get_cpu_backup_pointer(buffer.pointer, ctypes.c_uint64(100))
            assert ctypes.string_at(backup, 100) == bytes(data[:100].tolist())
        assert c.tms_resume(b"") == 0 and torch.equal(on_disk.read(), on_host.read())
        assert c.tms_pause(b"x" * 300) == -1
        c.set_memory_margin_bytes(ctypes.c_uint64(2**33))
        assert saver.memory_margin_bytes == 2**33
        """)


@pytest.mark.parametrize("beside_ours", [False, True])
def test_the_hook_of_upstream_0_0_6_is_refused(run, tmp_path, beside_ours):
    from tests.fake_cuda import build

    (tmp_path / "hook.c").write_text("void tms_pause(void) {}")
    hook = tmp_path / "torch_memory_saver_cpp.abi3.so"
    build.run(build.CC, "-shared", "-fPIC", tmp_path / "hook.c", "-o", hook)
    ours = launch.hook_variables()["LD_PRELOAD"] * beside_ours
    run(
        """
        with pytest.raises(MemorySaverError, match="own hook"), saver.region():
            pass
        """,
        {"LD_PRELOAD": f"{ours} {hook}"},
    )
