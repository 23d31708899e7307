"""Tensors under a tag, sent through torch.multiprocessing."""

import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.multiprocessing import reductions

from tests.compat import launch
from tests.contract.remote import RemoteError
from tests.support import MiB, holds, noise, place, settle
from tms_integrations import MemorySaverError, PausedMemoryError, _memory

cuda = pytest.mark.cuda


@cuda
def test_a_model_as_an_argument_of_a_spawned_process(saver, tag, start_remote):
    with saver.region(tag, enable_cpu_backup=True):
        model = torch.nn.Linear(64, 32).cuda()
    model.bias.requires_grad_(False)
    address, values = model.weight.data_ptr(), torch.randn(32, 64)
    remote = start_remote("spawn", model=model, row=model.weight.detach()[3])
    described = "[(type(p), p.requires_grad, p.shape) for p in model.parameters()]"
    assert remote.value(described) == eval(described, {"model": model})
    remote.run("model.weight.data.copy_(values); assert holds(row, values[3])", values=values)
    assert holds(model.weight, values)
    assert (model.weight.data_ptr(), _memory.segment_at(address).tag) == (address, tag)

    with pytest.raises(MemorySaverError, match=f"process {remote.process.pid} "):
        saver.pause(tag)
    remote.run("del model, row; gc.collect()")
    saver.pause(tag)
    saver.resume(tag)
    assert holds(model.weight, values)


@cuda
def test_a_queue_keeps_a_tensor_alive_until_it_has_arrived(saver, tag, start_remote):
    queue = torch.multiprocessing.get_context("forkserver").Queue()
    remote = start_remote(queue=queue)
    for seed in 1, 1, 2:
        queue.put(place(saver, tag, "cuda", noise(MiB, seed)))
    queue.close()
    queue.join_thread()
    settle()
    assert remote.value("[holds(queue.get(), noise(MiB, 1)) for _ in range(3)]") == [1, 1, 0]
    assert not _memory.holders()
    settle()
    assert saver.stats()[tag].device_bytes == 0


@cuda
def test_a_tensor_that_arrives_twice_is_mapped_once_and_freed_in_the_end(saver, tag, remote):
    tensor = place(saver, tag, "cuda", noise(MiB))
    remote.run(first=tensor)
    assert remote.value("second.data_ptr() - first.data_ptr()", second=tensor[512:]) == 512
    del tensor
    remote.run("del first, second")
    assert not _memory.holders()
    settle()
    assert saver.stats()[tag].device_bytes == 0


@cuda
def test_a_tensor_can_be_sent_on_and_back(saver, tag, start_remote):
    first, second = start_remote(), start_remote()
    tensor = place(saver, tag, "cuda", noise(MiB))
    address = tensor.data_ptr()
    first.run(tensor=tensor)
    del tensor
    pickled = first.run("""
from multiprocessing.reduction import ForkingPickler
part = tensor.new_empty(0).set_(tensor.untyped_storage()[1024:2048])
result = bytes(ForkingPickler.dumps([tensor, part]))
""")
    first.kill()
    assert not _memory.holders()
    second.run("import pickle; tensor, part = pickle.loads(pickled)", pickled=pickled)
    assert second.value("holds(tensor, noise(MiB)) and holds(part, noise(MiB)[1024:2048])")
    assert [holder.pid for holder in _memory.holders()] == [second.process.pid]

    back = second.value("tensor")
    second.run("del tensor, part")
    assert back.data_ptr() == address and not _memory.holders()
    del back
    settle()
    assert saver.stats()[tag].device_bytes == 0


@cuda
def test_a_paused_tensor_is_neither_sent_nor_received(saver, tag, remote):
    tensor = place(saver, tag, "cuda", noise(MiB))
    pickled = bytes(ForkingPickler.dumps(tensor))
    saver.pause(tag)
    with pytest.raises(PausedMemoryError, match=rf"send a tensor.*resume\('{tag}'\)"):
        ForkingPickler.dumps(tensor)
    with pytest.raises(RemoteError, match=rf"PausedMemoryError.*resume\('{tag}'\)"):
        remote.run("import pickle; pickle.loads(pickled)", pickled=pickled)


@cuda
def test_torchs_tuple_can_be_taken_apart_as_engines_do(saver, tag, remote):
    tensor = place(saver, tag, "cuda", noise(MiB))
    rebuild, arguments = reductions.reduce_tensor(tensor)
    assert rebuild is reductions.rebuild_cuda_tensor and arguments[6] == tensor.device.index
    remote.run(
        """
import pickle
from torch.multiprocessing.reductions import rebuild_cuda_tensor
arguments = list(pickle.loads(pickled))
arguments[6] = 0
assert holds(rebuild_cuda_tensor(*arguments), noise(MiB))
""",
        pickled=pickle.dumps(arguments),
    )


@cuda
def test_ordinary_tensors_still_go_by_cuda_ipc(saver, tag, remote):
    tagged, ordinary = place(saver, tag, "cuda", noise(MiB)), noise(MiB, 1).cuda()
    remote.run(tagged=tagged, ordinary=ordinary, again=ordinary[1:])
    assert remote.value("holds(ordinary, noise(MiB, 1)) and holds(again, noise(MiB, 1)[1:])")
    remote.run("del tagged")
    assert not _memory.holders()
    remote.run("del ordinary, again")


def test_a_cpu_tensor_leaves_its_tag_with_a_warning_unless_it_is_paused(saver, tag, remote, warned):
    tensor = place(saver, tag, "cpu", noise(MiB))
    saver.pause(tag)
    with pytest.raises(PausedMemoryError, match=tag):
        remote.run(tensor=tensor)
    saver.resume(tag)
    remote.run("assert holds(tensor, noise(MiB)); tensor.copy_(noise(MiB, 1))", tensor=tensor)
    assert holds(tensor, noise(MiB, 1))
    assert any(f"leaves its tag '{tag}'" in warning for warning in warned())


@cuda
@pytest.mark.parametrize("package", ["tms_integrations", "torch_memory_saver"])
def test_whole_process_mode_sends_before_the_savers_first_call(run_python, package):
    code = f"""
        import pickle, pytest, torch
        from multiprocessing.reduction import ForkingPickler
        from {package} import torch_memory_saver as saver
        from tests.support import MiB, holds, noise
        from tms_integrations import MemorySaverError

        def held_elsewhere(tensor):
            from tms_integrations._memory.sharing import holder, sending

            handle = torch.multiprocessing.reductions.reduce_tensor(tensor)[1][7]
            return holder.open_storages([sending._read(handle).offer])

        tensor = noise(MiB).cuda()
        assert pickle.loads(ForkingPickler.dumps(tensor)).data_ptr() == tensor.data_ptr()
        held = held_elsewhere(tensor)
        with pytest.raises(MemorySaverError, match="holds 1.00 MiB of tag 'default'"):
            saver.pause()
        del held
        saver.pause()
        [newer] = held_elsewhere(noise(MiB, 1).cuda())
        assert holds(tensor.new_empty(0).set_(newer), noise(MiB, 1))
        saver.resume()
        assert holds(tensor, noise(MiB))
    """
    overlay = package == "torch_memory_saver"
    variables = launch.overlay_variables(preload=True) if overlay else launch.hook_variables()
    run_python(code, variables | launch.WHOLE_PROCESS)


def test_importing_the_package_patches_nothing(remote):
    remote.run("""
before = dict(vars(torch.UntypedStorage))
from tms_integrations import offload, torch_memory_saver
torch_memory_saver.stats()
assert dict(vars(torch.UntypedStorage)) == before
""")
