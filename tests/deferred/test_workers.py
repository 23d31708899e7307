"""A parent that never starts CUDA, and the workers that it forks."""

import importlib.util
import textwrap

import pytest

from tests import fake_cuda

PRELUDE = """
import multiprocessing, warnings
import torch
from tms_integrations import MemorySaverError, deferred, torch_memory_saver as saver

def in_worker(work):
    ours, theirs = multiprocessing.Pipe()

    def main():
        torch.set_num_threads(1)
        theirs.send(work())

    worker = multiprocessing.get_context("fork").Process(target=main)
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    return ours.recv()
"""


@pytest.fixture
def run_parent(run_python):
    return lambda code: run_python(PRELUDE + textwrap.dedent(code))


def test_workers_move_from_one_pack_in_turn_and_at_once(run_parent, device):
    run_parent(f"""
        from concurrent.futures import ProcessPoolExecutor

        values = torch.randn(3 << 20)
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            with deferred() as held:
                if not {fake_cuda.active()}:  # it has no NVML, so torch would ask CUDA
                    torch.cuda.is_available()
                recurrent = torch.nn.LSTM(4, 4).cuda()
                tensor = values.cuda()
        held.pack()

        def work(_=None):
            torch.set_num_threads(1)
            held.move(tag="w", enable_cpu_backup=True, device={device!r})
            saver.pause("w")
            saver.resume("w")
            same = torch.equal(tensor.cpu(), values)
            tensor.copy_(-values)  # which no other process may notice
            return same, tensor.untyped_storage().device.type

        def job(_):
            return in_worker(work)

        assert in_worker(work) == in_worker(work) == (True, {device!r})
        with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
            assert list(pool.map(job, range(2))) == [(True, {device!r})] * 2
        assert not torch.cuda.is_initialized() and "<packed>" in repr(tensor)
        assert work() == (True, {device!r})
    """)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "start",
    [
        "torch.cuda.init()",
        "torch.cuda.is_available()",
        "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)",
    ],
)
def test_worker_says_that_cuda_was_started_before_the_fork(run_parent, start):
    result = run_parent(f"""
        with deferred() as held:
            tensor = torch.ones(4).cuda()
        held.pack()
        {start}

        def work():
            try:
                held.move()
            except MemorySaverError as error:
                return str(error)

        print(in_worker(work))
    """)
    assert "CUDA was started before this process was forked" in result.stdout


@pytest.mark.cuda
def test_starting_cuda_inside_the_block_warns(run_parent):
    result = run_parent("""
        with deferred():
            torch.cuda.synchronize()
    """)
    assert ".py:" in result.stderr and "script_" in result.stderr
    assert "RuntimeWarning: CUDA was started inside deferred()" in result.stderr


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_workers_give_the_tokens_of_a_plainly_placed_hugging_face_model(run_parent, target):
    run_parent(f"""
        def build():
            from transformers import LlamaConfig, LlamaForCausalLM

            torch.manual_seed(0)
            config = LlamaConfig(
                vocab_size=4096, hidden_size=256, intermediate_size=1024, num_hidden_layers=4,
                num_attention_heads=8, tie_word_embeddings=True, initializer_range=0.2,
            )
            return LlamaForCausalLM(config).eval()

        def generate(model):
            prompt = torch.tensor([[5, 6, 7]], device=model.device)
            return model.generate(prompt, max_new_tokens=24, do_sample=False)[0].tolist()

        with deferred() as held:
            model = build().cuda()
        assert model.device == torch.device("cuda:0")
        held.pack()

        def work():
            held.move(tag="weights", enable_cpu_backup=True, device={target!r})
            assert model.lm_head.weight is model.model.embed_tokens.weight
            tokens = generate(model)
            saver.pause("weights")
            saver.resume("weights")
            assert generate(model) == tokens
            return tokens

        first, second = in_worker(work), in_worker(work)
        plain = in_worker(lambda: generate(build().to({target!r})))
        assert first == second == plain and len(set(plain)) > 12, (first, second, plain)
        assert not torch.cuda.is_initialized()
    """)
