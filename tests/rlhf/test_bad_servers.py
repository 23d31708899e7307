"""Servers that answer wrongly, slowly or not at all, and a trainer that is stopped meanwhile."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading

import pytest

from tests.rlhf.doubles import Refusal, SGLang, make_weights
from tms_integrations.rlhf import Rollout, RolloutError

WRONG_ANSWERS = {
    "failure": ({"success": False, "message": "no \x1b[2Jroom"}, r"no \\x1b\[2Jroom"),
    "html": ("<html>\x07Sign in</html>", r"not the engine's.*\\x07Sign in"),
    "other json": ({"hello": 1}, "not the engine's.*hello"),
}


@pytest.mark.parametrize("answer", WRONG_ANSWERS)
def test_a_wrong_answer_to_any_call_is_an_error_that_names_the_server(kind, serve, cpu_ipc, answer):
    reply, message = WRONG_ANSWERS[answer]

    def run(engine):
        rollout = Rollout(engine.url)
        with rollout.step(make_weights(1)):
            pass
        rollout.generate([[1]], max_new_tokens=1)

    clean = serve(kind(make_weights(0)))
    run(clean)
    for route in dict.fromkeys(clean.calls):
        engine = serve(kind(make_weights(0)))

        def handle(*call, route=route, engine=engine, handle=engine.handle):
            right = handle(*call)
            return reply if engine.calls[-1] == route else right

        engine.handle = handle
        with pytest.raises(RolloutError, match=f"{engine.url}/.*{message}") as caught:
            run(engine)
        assert str(caught.value).replace("\n", "").isprintable(), route


@pytest.mark.parametrize("plugin", [True, False])
def test_a_refused_key_does_not_count_the_engine_out_of_service(kind, serve, plugin):
    engine = serve(kind({}, plugin=plugin))
    rollout = Rollout(engine.url, in_flight="abort")

    def refuse():
        raise Refusal("Unauthorized", 401)

    engine.before[engine.drain_route] = refuse
    with pytest.raises(RolloutError, match=r"401.*admin_api_key") as caught:
        rollout.release_memory_occupation()
    assert caught.value.states[0].serving and "is not serving" not in str(caught.value)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nX: ", b"HTTP/1.1 200 OK\r\n\r\n"])
def test_a_reply_that_never_ends_does_not_outlast_the_timeout(start):
    done = threading.Event()

    def drip(listener):
        with listener.accept()[0] as connection:
            connection.sendall(start)
            while not done.wait(0.02):
                try:
                    connection.sendall(b" ")
                except OSError:
                    return

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=drip, args=(listener,), daemon=True).start()
        with pytest.raises(RolloutError, match=r"no answer within the timeout of 0\.3 s"):
            Rollout(f"127.0.0.1:{listener.getsockname()[1]}", timeout=0.3)
        done.set()


@pytest.mark.timeout(60)
@pytest.mark.parametrize("call", ["connect", "generate", "push"])
def test_ctrl_c_waits_for_no_stalled_replica(serve, cpu_ipc, call, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    engines = [serve(SGLang(make_weights(0))) for _ in range(2)]
    urls, release = [engine.url for engine in engines], threading.Event()
    main = threading.main_thread().ident
    both = threading.Barrier(2, action=lambda: signal.pthread_kill(main, signal.SIGINT))
    route = {"connect": "model_info", "generate": "generate", "push": SGLang.begin_route}[call]

    def stall():
        both.wait()
        release.wait()
        raise Refusal("too late")

    for engine in engines:
        engine.before[route] = stall
    try:
        with pytest.raises(KeyboardInterrupt):
            rollout = Rollout(urls)
            rollout.generate([[1], [2]], max_new_tokens=1)
            rollout.update_weights(make_weights(1))
        for thread in threading.enumerate():
            if thread.name == "tms-rlhf":
                thread.join()
        assert [engine.calls[-1] for engine in engines] == [route, route]
    finally:
        release.set()
    for engine in engines:
        engine.before.clear()
    if call == "push":
        rollout.update_weights(make_weights(2))
        assert all(engine.admitting for engine in engines)


HOLD_A_FOLDER = """
import json, pathlib, runpy, sys
folder = runpy.run_path(sys.argv[1])["PushFolder"](pathlib.Path(sys.argv[2]))
folder.create()
(folder.path / "model-00001.safetensors").touch()
print(json.dumps(folder.path.name), flush=True)
sys.stdin.read()
"""


def test_a_push_clears_the_folder_of_a_dead_one_and_no_other(serve, tmp_path):
    from tms_integrations.rlhf._transports import folders

    young, old = (tmp_path / f"tms-weights-{digit * 8}-{'0' * 32}" for digit in "01")
    for path in (young, old, tmp_path / "weights-of-mine"):
        path.mkdir()
    os.utime(old, (0, 0))
    rollout = Rollout(serve(SGLang({})).url, transport="disk", checkpoint_dir=tmp_path)
    command = [sys.executable, "-c", HOLD_A_FOLDER, folders.__file__, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        theirs = json.loads(other.stdout.readline())
        rollout.update_weights(make_weights(1))
        assert set(os.listdir(tmp_path)) == {theirs, young.name, "weights-of-mine"}
        other.terminate()
    rollout.update_weights(make_weights(2))
    assert set(os.listdir(tmp_path)) == {young.name, "weights-of-mine"}
