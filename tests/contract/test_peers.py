"""Which GPUs get access to a tag's memory. Contexts last, so each case starts a new process."""

import pytest

pytestmark = pytest.mark.fake

START = """
    import threading, torch
    from tests import fake_cuda
    from tests.support import *
    from tms_integrations import torch_memory_saver as saver

    fake, data = fake_cuda.driver(), noise(3 * MiB)
    access = lambda tensor: fake.devices_with_access(tensor.data_ptr())
"""


def test_a_peer_gets_access_only_when_the_process_starts_to_use_it(run_python):
    run_python(f"""{START}
    torch.cuda.set_device(1)
    active, paused = (place(saver, tag, "cuda:1", data) for tag in ("active", "paused"))
    saver.pause()
    saver.resume("active")
    saver.stats()
    assert access(active) == {{1}} and fake.counter("contexts") == 1

    torch.cuda.synchronize(0)
    assert access(active) == {{0, 1}} and access(paused) == set()

    # The copy runs on the source's GPU, so it is GPU 0 that needs the access.
    other = noise(3 * MiB, seed=1)
    active.copy_(other.to("cuda:0"))
    assert holds(active, other)
    saver.resume("paused")
    assert access(paused) == {{0, 1}} and holds(paused.to("cuda:0"), data)
    assert access(place(saver, "later", "cuda:0", data)) == {{0, 1}}
    """)


def test_a_copy_works_from_a_gpu_that_torch_never_had_to_select(run_python):
    run_python(f"""{START}
    torch.cuda.set_device(1)
    tensor, other = place(saver, "a", "cuda:1", data), noise(3 * MiB, seed=1)
    made = []
    # A new thread starts on GPU 0, and its first call there makes the context.
    thread = threading.Thread(target=lambda: made.append(other.to("cuda:0")))
    thread.start()
    thread.join()
    assert holds(tensor.copy_(made[0]), other) and access(tensor) == {{0, 1}}
    """)
