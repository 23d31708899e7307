"""Trials and pushes to SGLang's ranks, which are real processes that run its own receiving code.

gloo takes the place of NCCL. The ranks are pipeline stages, or data-parallel replicas, because
SGLang numbers neither for a group. tests/rlhf/test_ranks.py says what else is stood in for.
"""

import contextlib
import json
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from tests.engines.ranks import llama
from tests.engines.ranks.pool import Pool, ask
from tests.rlhf import test_real_sglang
from tms_integrations._engines.client.protocol import (
    PROBE,
    Bucket,
    EngineError,
    Entry,
    Group,
    Handle,
)
from tms_integrations._torch import ipc
from tms_integrations.rlhf import Rollout
from tms_integrations.sglang import _buckets
from tms_integrations.sglang.client import for_engine

pytestmark = [pytest.mark.sglang, pytest.mark.fake]


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    folder = tmp_path_factory.mktemp("groups")
    (folder / "model").mkdir()
    (folder / "model" / "config.json").write_text(json.dumps(llama.CONFIG))
    loopback = {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    with contextlib.closing(Pool("sglang", folder, loopback)) as started:
        yield started


@pytest.fixture(scope="module", params=["pipeline", "replicas"])
def running(request, pool):
    """The real `Engine` and tokenizer manager, with two ranks."""
    with mock.patch("torch.cuda.is_available", return_value=False):
        from sglang.srt import runtime_context
        from sglang.srt.managers import io_struct
        from sglang.srt.plugins import load_plugins
        from sglang.srt.server_args import ServerArgs

        load_plugins()
        sizes = {"pp_size": 2} if request.param == "pipeline" else {"dp_size": 2}
        args = ServerArgs(model_path="dummy", **sizes)

    def receive(message):
        wire = io_struct.msgpack_encode(message)
        if request.param == "pipeline":
            for stage in ranks:
                (wire,) = ask([stage], "ingest", wire)
        else:
            ask(ranks, "ingest", wire)
        replies = ask(ranks, "end_iteration")
        for reply in replies[:1] if request.param == "pipeline" else reversed(replies):
            test_real_sglang.answer(manager, io_struct.msgpack_decode(reply))

    if request.param == "pipeline":
        ranks = pool.start(tp=1, pp=2)
    else:
        ranks = [pool.start(tp=1, pp=1, dp=2, dp_rank=index)[0] for index in range(2)]
    with contextlib.ExitStack() as stack:
        for rank in ranks:
            stack.callback(rank.close)
        runtime_context.publish(args, role="test")
        stack.callback(runtime_context.reset_context)
        manager = test_real_sglang.make_manager(args, receive)
        engine = test_real_sglang.make_engine(manager, stack)
        engine.ranks = ranks
        yield engine


@pytest.fixture
def engine(running, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(_buckets, "BACKEND", "gloo")
    return running


class Trainer:
    """Drives the client and the sender as the protocol says."""

    def __init__(self, engine, timeout=30):
        self.client = for_engine(engine, timeout)
        self.traits = self.client.describe()
        listener = socket.create_server(("127.0.0.1", 0))
        size = self.traits.ranks + 1
        self.group = Group("127.0.0.1", listener.getsockname()[1], size, uuid.uuid4().hex)
        self.sender = self.traits.sender(listener, self.group, torch.device("cpu"), timeout)

    def together(self, ours, theirs):
        with ThreadPoolExecutor() as threads:
            sent = threads.submit(ours)
            try:
                theirs()
            except EngineError:
                self.sender.close()
                raise
            sent.result()

    def join(self):
        self.together(self.sender.connect, lambda: self.client.join(self.group))
        return self

    def send(self, tensors):
        entries, buffer = bucket_of(tensors)
        self.together(
            lambda: self.sender.send(entries, buffer),
            lambda: self.client.receive(self.group, entries),
        )

    def push(self, tensors):
        self.client.begin_update()
        pairs = list(tensors.items())
        self.send(dict(pairs[:9]))
        self.send(dict(pairs[9:]))
        outcome = self.client.end_update()
        if outcome and not outcome.undefined:
            self.client.commit(1)
        return outcome


def bucket_of(tensors):
    entries, buffer, end = [], torch.zeros(1 << 20, dtype=torch.uint8), 0
    for name, tensor in tensors.items():
        entries.append(Entry(name, tensor.dtype, tuple(tensor.shape), end))
        buffer[end : end + tensor.nbytes] = tensor.flatten().view(torch.uint8)
        end += -(-tensor.nbytes // 256) * 256
    return entries, buffer


def holds(engine, version):
    return ask(engine.ranks, "holds", version) + ask(engine.ranks, "has_its_draft") == [True] * 4


def test_a_step_over_ipc(engine):
    with Rollout(engine, transport="ipc", bucket_size="96KiB").step(llama.weights(2)):
        assert ask(engine.ranks, "is_released") == [True, True]
    assert holds(engine, 2)


def test_each_rank_tries_its_own_handle_and_lets_go(engine):
    client = for_engine(engine, 30)
    assert len(client.describe().gpus) == 2

    def try_with(*contents):
        buffers = [torch.tensor(list(one), dtype=torch.uint8).cuda() for one in contents]
        exports = [ipc.Export(buffer.untyped_storage(), 1) for buffer in buffers]
        handles = [[Handle(*export.handles[0])] for export in exports]
        entries = [Entry("probe", torch.uint8, (len(PROBE),), 0)]
        try:
            # The ranks must not turn to the trainer's GPU.
            client.try_bucket(Bucket(entries, handles, "not visible to the ranks", ()))
        finally:
            for export in exports:
                export.close()
                assert not export.is_read()

    try_with(PROBE, PROBE)
    with pytest.raises(EngineError, match=r"on dp(0-rank1|1-rank0): .*does not hold"):
        try_with(PROBE, PROBE[::-1])


def test_a_broadcast_push_is_verified(engine):
    trainer = Trainer(engine).join()
    trainer.client.release(["weights"], keep_weights=False)
    trainer.client.resume(["weights"])
    # This one leaves a gap in the buffer, and would misalign the wider tensors after it.
    odd = {"unknown": torch.ones(3, dtype=torch.bfloat16)}
    partial = {name: tensor for name, tensor in llama.weights(1).items() if name != llama.WHOLE}
    assert trainer.push(partial).undefined == {llama.WHOLE}
    outcome = trainer.push(odd | llama.weights(1))
    assert outcome.unused == set(odd) and not outcome.undefined
    assert holds(engine, 1)
    trainer.sender.close()


@pytest.mark.parametrize("fault", ["shape", "trainer"])
def test_the_ranks_outlive_a_failed_broadcast(engine, fault):
    trainer = Trainer(engine).join()
    trainer.client.begin_update()
    if fault == "shape":
        with pytest.raises(EngineError, match=r"\[7\]"):
            trainer.send({"model.norm.weight": torch.ones(7)})
    else:
        trainer.sender.close()
        with pytest.raises(EngineError, match=r"receive failed on .*dp0-rank0"):
            trainer.client.receive(trainer.group, bucket_of(llama.weights(1))[0])
    trainer.client.cancel_update()
    trainer = Trainer(engine).join()
    assert not trainer.push(llama.weights(0)).undefined
    assert holds(engine, 0)
    trainer.sender.close()


def test_a_sender_gives_up_on_ranks_that_never_come(engine):
    with pytest.raises(EngineError, match="broadcast to SGLang failed"):
        Trainer(engine, timeout=0.3).sender.connect()
