"""The NCCL transport and the choice of a transport, with a TCP connection in place of NCCL.

Each engine's real `Sender` is tested with that engine, and on a GPU in scenarios_of_ranks.py.
"""

import contextlib
import dataclasses
import gc
import socket
import threading

import pytest
import torch

from tests.rlhf.doubles import Refusal, SGLang, assert_holds, make_weights
from tms_integrations._engines.client.http import Server
from tms_integrations._engines.client.protocol import EngineError
from tms_integrations.rlhf import Rollout, RolloutError, _roster
from tms_integrations.rlhf._transports import buffers, ipc


class TcpSender:
    def __init__(self, listener, group, device, timeout):
        listener.settimeout(timeout)
        self._sockets = [listener]

    def connect(self):
        try:
            self._sockets.append(self._sockets[0].accept()[0])
        except OSError as error:
            raise EngineError(f"nobody came: {error}") from None

    def send(self, entries, buffer):
        self._sockets[1].recv(1)  # Like a broadcast, it reads the buffer only once the ranks ask.
        for entry in entries:
            self._sockets[1].sendall(buffer[entry.offset :][: entry.nbytes].clone().numpy())

    def close(self):
        for one in self._sockets:
            with contextlib.suppress(OSError), one:
                one.shutdown(socket.SHUT_RDWR)


class Remote(SGLang):
    """An engine on another GPU. It takes the place of the client's two calls for NCCL."""

    def __init__(self):
        super().__init__(make_weights(0))
        self.gpus, self.groups, self.connection, self.joins = ["uuid-1"], [], None, True

    def join(self, group):
        assert not self.in_session
        self.groups.append(group)
        self.close_connection()
        if self.joins:
            self.connection = socket.create_connection((group.address, group.port), 20)

    def receive(self, group, entries):
        assert group == self.groups[-1]
        self.connection.sendall(b"?")
        pairs = []
        for entry in entries:
            data = bytearray(self.connection.recv(entry.nbytes, socket.MSG_WAITALL))
            pairs.append((entry.name, torch.frombuffer(data, dtype=entry.dtype).view(entry.shape)))
        self.load_bucket(pairs)

    def close_connection(self):
        if self.connection:
            self.connection.close()


@pytest.fixture
def engines(serve, cpu_ipc, monkeypatch):
    started, real = [serve(Remote()) for _ in range(3)], _roster.server_client

    def server_client(server):
        client, (engine,) = real(server), [one for one in started if one.url == server.url]
        traits = dataclasses.replace(client.describe(), sender=TcpSender, nccl_obstacle=None)

        def call(route, **arguments):
            try:
                engine.handle(route, {}, arguments)
            except Refusal as error:
                raise EngineError(str(error)) from None

        client.describe = lambda: traits
        client.join = lambda group: call("join", group=group)
        client.receive = lambda group, entries: call("receive", group=group, entries=entries)
        return client

    monkeypatch.setattr(_roster, "server_client", server_client)
    monkeypatch.delenv("NCCL_HOSTID", raising=False)
    yield started
    for engine in started:
        engine.close_connection()


def connect(engines, **options):
    options = {"transport": "nccl", "bucket_size": 8192} | options
    return Rollout([engine.url for engine in engines], **options)


def step(rollout, seed):
    with rollout.step(make_weights(seed)):
        pass


def test_each_replica_joins_one_group_on_loopback_before_the_release(engines):
    rollout = connect(engines)
    for seed in (1, 2):
        step(rollout, seed)
    for engine in engines:
        assert_holds(engine, make_weights(2))
        assert engine.admitting and len(engine.buckets) == 6
        assert [(group.address, group.size) for group in engine.groups] == [("127.0.0.1", 2)]
        assert engine.calls.index("join") < engine.calls.index(engine.drain_route)
    assert len({engine.groups[0].port for engine in engines}) == 3
    del rollout
    gc.collect()
    assert [engine.connection.recv(1) for engine in engines] == [b""] * 3


def test_the_next_bucket_is_filled_while_the_last_travels(engines):
    filled, overlapped = threading.Event(), []

    def source():
        for index, pair in enumerate(make_weights(1).items()):
            if index == 4:  # Two tensors make a bucket, so the second is full.
                filled.set()
            yield pair

    engines[0].before["receive"] = lambda: overlapped.append(filled.wait(20))
    connect(engines).update_weights(source())
    assert overlapped == [True] * 3
    assert_holds(engines[0], make_weights(1))


def test_a_replica_that_fails_half_way_gets_a_new_group_and_the_others_go_on(engines):
    rollout = connect(engines)
    engines[1].fail("receive", on_call=2)
    with pytest.raises(RolloutError, match="receive met a gremlin") as caught:
        step(rollout, 1)
    assert [state.serving for state in caught.value.states] == [True, False, True]
    assert_holds(engines[2], make_weights(1))
    step(rollout, 2)
    assert [len(engine.groups) for engine in engines] == [1, 2, 1]
    assert_holds(engines[1], make_weights(2))


def test_several_ranks_join_while_no_request_runs_and_then_serve_again(engines):
    engine, admitting = engines[0], []
    engine.ranks, engine.gpus, engine.joins = 2, ["uuid-1", "uuid-2"], False
    engine.before["join"] = lambda: admitting.append(engine.admitting)
    with pytest.raises(RolloutError, match="did not join"):
        step(connect([engine], timeout=0.5), 1)
    assert admitting == [False] and engine.admitting and engine.groups[0].size == 3


def test_a_replica_that_never_joins_stops_a_step_but_not_a_push(engines):
    rollout, engines[0].joins = connect(engines, timeout=0.5), False
    with pytest.raises(RolloutError, match=r"did not join the NCCL group at 127\.0\.0\.1"):
        step(rollout, 1)
    assert not any(engine.drain_route in engine.calls for engine in engines)
    with pytest.raises(RolloutError) as caught:
        rollout.update_weights(make_weights(1))
    assert list(caught.value.failures) == [0] and engines[0].admitting
    assert_holds(engines[1], make_weights(1))
    engines[0].joins = True
    step(rollout, 2)
    assert_holds(engines[0], make_weights(2))


def test_a_source_that_breaks_lets_its_last_bucket_arrive_and_keeps_the_group(engines):
    def source():
        yield from list(make_weights(1).items())[:3]
        raise OSError

    rollout = connect(engines)
    with pytest.raises(OSError):
        rollout.update_weights(source())
    assert not any(engine.in_session or engine.admitting for engine in engines)
    step(rollout, 2)
    assert [len(engine.groups) for engine in engines] == [1, 1, 1]


def test_a_group_that_another_rollout_has_replaced_is_formed_anew(engines):
    first, second = connect(engines[:1]), connect(engines[:1])
    for seed, rollout in enumerate([first, second, first]):
        step(rollout, seed)
        assert_holds(engines[0], make_weights(seed))


def test_an_engine_on_the_trainers_gpu_is_refused_up_front(engines):
    engines[1].gpus = ["uuid-0"]
    with pytest.raises(RolloutError, match="NCCL refuses two ranks on one GPU"):
        step(connect(engines), 1)
    assert all(engine.admitting and not engine.groups for engine in engines)


def test_another_host_gets_nccl_on_the_address_that_reaches_it_or_the_disk_it_was_given(
    engines, monkeypatch, tmp_path
):
    monkeypatch.setattr(Server, "is_local", lambda server: False)
    assert Server(engines[0].url, api_key=None, admin_api_key=None, timeout=5).own_address() == (
        "127.0.0.1"
    )
    monkeypatch.setattr(Server, "own_address", lambda server: "127.0.0.2")
    step(connect(engines[:1], transport="auto"), 1)
    assert engines[0].groups[0].address == "127.0.0.2"
    step(connect(engines[1:], transport="auto", checkpoint_dir=tmp_path), 1)
    assert engines[1].reload_route in engines[1].calls and not engines[1].groups


@pytest.fixture(params=["unreadable", "never counted down"])
def ipc_fault(request, monkeypatch):
    """Breaks CUDA IPC, and gives what the error has to say."""
    if request.param == "unreadable":
        monkeypatch.setattr(ipc, "PROBE", bytes(len(ipc.PROBE)))
        return "peer access"
    monkeypatch.setattr(ipc, "_CLOSING_SECONDS", 0)
    monkeypatch.setattr(buffers.Buffer, "recall", lambda buffer: None)
    return "/dev/shm"


def test_auto_takes_the_next_transport_that_works(engines, ipc_fault, tmp_path):
    engines[1].gpus = ["uuid-0"]
    rollout = connect(engines[:2], transport="auto", checkpoint_dir=tmp_path)
    step(rollout, 1)
    assert "receive" in engines[0].calls and engines[1].reload_route in engines[1].calls
    for engine in engines[:2]:
        assert_holds(engine, make_weights(1))


@pytest.mark.parametrize("transport", ["auto", "ipc"])
def test_if_none_works_the_error_has_each_cause_and_nothing_is_released(
    engines, ipc_fault, transport
):
    engines[0].gpus = ["uuid-0"]
    causes = [ipc_fault] + ["two ranks on one GPU", "checkpoint_dir"] * (transport == "auto")
    with pytest.raises(RolloutError, match="(?s)" + ".*".join(causes)):
        step(connect(engines[:1], transport=transport), 1)
    assert engines[0].drain_route not in engines[0].calls
