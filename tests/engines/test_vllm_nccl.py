"""Our sender against vLLM's real NCCL transfer engine, its rendezvous and the plugin's hooks.

Stood in for: the library's calls, on both sides, by queues. The workers are threads.
"""

import ctypes
import logging
import queue
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tms_integrations._engines.client.protocol import EngineError, Entry, Group, NoAnswerError
from tms_integrations._engines.plugin.weights import WeightState
from tms_integrations._torch import nccl
from tms_integrations.errors import MemorySaverError
from tms_integrations.vllm import _transfers
from tms_integrations.vllm._client.base import _listed
from tms_integrations.vllm._client.sender import NcclSender
from tms_integrations.vllm._updates import UpdateHooks

pytestmark = pytest.mark.fake

DEVICE = torch.device("cuda", 0)
ID = bytes(range(128, 256))
PATIENCE = 60
ENTRIES = [
    Entry("first", torch.bfloat16, (2, 8), 0),
    Entry("empty", torch.float32, (0,), 256),
    Entry("last", torch.float32, (3,), 256),
]


def memory_at(address, nbytes):
    """A tensor over the fake driver's memory, for copies."""
    interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=DEVICE)


class Wire:
    """NCCL as the sender calls it. Each rank's list of collectives has to come out the same."""

    def __init__(self):
        self.calls = {0: []}
        self.inboxes = {1: queue.Queue(), 2: queue.Queue()}
        self.aborted = threading.Event()
        self.stuck = None  # an event that a broadcast waits for
        self.error = 0

    def ncclGetUniqueId(self, place):
        ctypes.memmove(place, ID, len(ID))

    def ncclCommInitRank(self, place, size, unique_id, rank):
        self.calls[rank].append(("init", size, bytes(unique_id)))

    def ncclAllReduce(self, source, target, count, dtype, operation, communicator, stream):
        self.calls[0].append(("all_reduce", count, dtype, operation))

    def ncclBroadcast(self, source, target, count, dtype, root, communicator, stream):
        if self.stuck:
            self.stuck.wait(PATIENCE)
        self.calls[0].append(("broadcast", count, root))
        for inbox in self.inboxes.values():
            inbox.put(memory_at(source, count).cpu() if count else None)
        return self.error

    def ncclCommGetAsyncError(self, communicator, place):
        pass

    def ncclCommAbort(self, communicator):
        self.aborted.set()

    def ncclGetErrorString(self, status):
        return b"remote process exited"


class WorkersWire:
    """vLLM's `NCCLLibrary`."""

    def __init__(self, wire):
        self._wire = wire

    def ncclGetRawVersion(self):
        return 0

    def ncclCommInitRank(self, size, unique_id, rank):
        from vllm.distributed.device_communicators.pynccl_wrapper import ncclUniqueId

        assert type(unique_id) is ncclUniqueId
        self._wire.calls[rank] = [("init", size, bytes(unique_id))]
        return rank

    def ncclAllReduce(self, source, target, count, dtype, operation, rank, stream):
        self._wire.calls[rank].append(("all_reduce", count, dtype, operation))

    def ncclBroadcast(self, source, target, count, dtype, root, rank, stream):
        if (data := self._wire.inboxes[rank].get(timeout=PATIENCE)) is not None:
            memory_at(target.value, len(data)).copy_(data)
        self._wire.calls[rank].append(("broadcast", count * {7: 4, 9: 2}[dtype], root))

    def ncclCommAbort(self, rank):
        self._wire.inboxes[rank].put(None)


class Model:
    def __init__(self):
        self.loaded, self.refuses = {}, None

    def load_weights(self, pairs):
        for name, tensor in pairs:
            self.loaded[name] = tensor.cpu()
            if name == self.refuses:
                raise ValueError(f"{name} does not fit")


class Worker:
    """The one worker of a data-parallel replica."""

    def __init__(self, replica):
        from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine

        parallel = SimpleNamespace(data_parallel_index=replica, world_size=1, rank=0)
        self.vllm_config = SimpleNamespace(parallel_config=parallel, model_config=None)
        self.model, self._weight_update_active = Model(), True
        self.weight_transfer_engine = self.engine = NCCLWeightTransferEngine(
            None, self.vllm_config, DEVICE, self.model
        )
        state = WeightState(SimpleNamespace(target=self.get_model), logging.getLogger())
        state.begin_push()
        self.hooks = UpdateHooks(self, None, state)

    def get_model(self):
        return self.model

    def join(self, group):
        def original(init_info):
            self.engine.init_transfer_engine(self.engine.parse_init_info(init_info))

        info = {"master_address": group.address, "master_port": group.port, "world_size": 3}
        self.hooks.join(original, init_info=info | {"rank_offset": -3, "memory_saver_group": ""})

    def receive(self):
        self.hooks.load(
            lambda update_info: self.engine.update_weights(update_info),
            update_info=_listed(ENTRIES),
        )


@pytest.fixture
def wire(monkeypatch):
    wire = Wire()
    monkeypatch.setattr(nccl, "_library", lambda: wire)
    return wire


@pytest.fixture
def make_sender(wire):
    senders = []

    def make(timeout=PATIENCE):
        listener = socket.create_server(("127.0.0.1", 0))
        group = Group(*listener.getsockname(), 3, "group")
        senders.append(NcclSender(listener, group, DEVICE, timeout))
        return senders[-1], group

    yield make
    for sender in senders:
        sender.close()


@pytest.fixture
def joined(wire, make_sender, monkeypatch):
    from vllm.distributed.device_communicators import pynccl

    monkeypatch.setattr(pynccl, "NCCLLibrary", lambda path: WorkersWire(wire))
    monkeypatch.setattr(pynccl, "current_stream", torch.cuda.current_stream)
    monkeypatch.setattr(_transfers, "_POLL_SECONDS", 0.01)
    sender, group = make_sender()
    workers = [Worker(4), Worker(5)]
    with ThreadPoolExecutor() as threads:
        joins = [threads.submit(worker.join, group) for worker in workers]
        sender.connect()
        for join in joins:
            join.result()
        contents = torch.randint(64, (512,), dtype=torch.uint8)
        yield SimpleNamespace(
            sender=sender,
            workers=workers,
            contents=contents,
            send=lambda: sender.send(ENTRIES, contents.to(DEVICE)),
            receive=lambda: [threads.submit(worker.receive) for worker in workers],
        )


@pytest.mark.vllm
def test_all_ranks_make_the_same_calls_even_if_a_loader_fails(joined, wire):
    good, bad = joined.workers
    bad.model.refuses = "first"
    receipts = joined.receive()
    joined.send()
    receipts[0].result()
    with pytest.raises(ValueError, match="first does not fit"):
        receipts[1].result()
    assert wire.calls[0] == wire.calls[1] == wire.calls[2]
    assert wire.calls[0][0] == ("init", 3, ID) and len(wire.calls[0]) == 5
    assert torch.equal(good.model.loaded["last"], joined.contents[256:268].view(torch.float32))
    assert good.model.loaded["first"].shape == (2, 8)


@pytest.mark.vllm
def test_workers_leave_a_group_whose_trainer_has_gone(joined, wire):
    receipts = joined.receive()
    joined.sender.close()
    for receipt in receipts:
        with pytest.raises(MemorySaverError, match="trainer left"):
            receipt.result()
    assert wire.aborted.wait(PATIENCE)
    with pytest.raises(RuntimeError, match="not initialized"):
        joined.workers[0].receive()


@pytest.mark.vllm
def test_a_call_that_is_stuck_in_nccl_is_left_and_aborted_only_afterwards(joined, wire):
    wire.stuck, joined.sender._thread.timeout = threading.Event(), 0.05
    with pytest.raises(NoAnswerError, match="did not receive a bucket within the timeout"):
        joined.send()
    assert not wire.aborted.is_set()
    wire.stuck.set()
    assert wire.aborted.wait(PATIENCE)


@pytest.mark.vllm
def test_a_broken_connection_is_an_error(joined, wire):
    wire.error = 6
    with pytest.raises(EngineError, match="remote process exited"):
        joined.send()
    assert wire.aborted.wait(PATIENCE)


@pytest.mark.vllm
def test_a_worker_says_so_if_it_cannot_reach_the_trainer():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(MemorySaverError, match="cannot reach the trainer"):
            Worker(4).join(Group(*deaf.getsockname(), 3, "group"))


@pytest.mark.parametrize("arrivals", [0, 1])
def test_nccl_is_not_entered_unless_every_worker_comes(make_sender, wire, arrivals):
    sender, group = make_sender(timeout=0.3)
    with mock.patch.object(nccl, "new_id") as new_id:
        for _ in range(arrivals):
            socket.create_connection((group.address, group.port)).close()
        with pytest.raises(EngineError, match="did not join"):
            sender.connect()
        sender._thread._thread.join(PATIENCE)
    assert sender._thread.close_and_wait() and not new_id.called


def test_closing_ends_the_wait(make_sender):
    sender, _ = make_sender()
    threading.Timer(0.05, sender.close).start()
    with pytest.raises(EngineError, match="closed"):
        sender.connect()


def test_torchs_nccl_has_the_functions_and_reports_a_bad_call(fake):
    with pytest.raises(RuntimeError, match="NCCL failed: invalid argument"):
        nccl._check(nccl._library().ncclCommGetAsyncError(None, None))
