"""`share_weights`, against doubles whose weights lie under a tag on the GPU."""

import copy
import gc
import io
import itertools
import signal
import threading
import time

import pytest
import torch

from tests.contract.remote import Remote
from tests.contract.test_waiting import on_sigterm
from tests.engines.servers import until
from tests.rlhf import lora_doubles
from tests.rlhf.host_kernels import host_kernels
from tests.rlhf.peft_models import assert_serves, llama, peft, train, transformers
from tests.support import MiB, is_mapped
from tms_integrations import _memory, offload
from tms_integrations._memory import pools
from tms_integrations._offload import TrainerState, gradients
from tms_integrations._torch.modes import no_dispatch_modes
from tms_integrations._torch.read_only import make_read_only
from tms_integrations.errors import BackupError, MemorySaverError, PausedMemoryError
from tms_integrations.rlhf import Rollout, RolloutError

pytestmark = pytest.mark.cuda
TOKENS = torch.arange(12)[None]


@pytest.fixture(autouse=True)
def _kernels():
    with host_kernels():
        yield


@pytest.fixture
def start(serve):
    yield lambda kind=lora_doubles.Vllm, model=None, **options: serve(
        lora_doubles.on_gpu(kind, llama() if model is None else model, **options)
    )
    gc.collect()


def adapted(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **options))


def on_meta(**config):
    with torch.device("meta"):
        return llama(1, **config)


def logits(model):
    model.set_attn_implementation("eager")
    return model(TOKENS.to(model.device)).logits.cpu()


def is_shared(tensor):
    return _memory.is_imported(tensor.data_ptr())


def shared_model(engine):
    model, rollout = adapted(on_meta()), Rollout(engine.url)
    rollout.share_weights(model)
    return model, rollout


@pytest.mark.parametrize("wrapped_first", [False, True])
@pytest.mark.parametrize("place", ["meta", "cpu", "cuda"])
def test_the_model_computes_on_the_engines_memory(start, place, wrapped_first):
    config = {"tie_word_embeddings": wrapped_first, "num_key_value_heads": 1}
    engine = start(model=llama(**config))
    model = on_meta(**config) if place == "meta" else llama(**config).to(place)
    model = adapted(model) if wrapped_first else model
    before = list(model.parameters())
    Rollout(engine.url).share_weights(model)
    assert all(one is other for one, other in zip(before, model.parameters(), strict=True))
    model = model if wrapped_first else adapted(model)

    for name, one in model.named_parameters():
        assert one.is_cuda and is_shared(one) == ("lora_" not in name) != one.requires_grad
        assert "lora_A" not in name or one.std() > 0.01
    torch.testing.assert_close(logits(model), logits(llama(**config)))
    engine.models[0].model_layers_1_self_attn_qkv_weight[-1].zero_()
    assert not model.get_base_model().model.layers[1].self_attn.v_proj.weight[-1].any()


@pytest.mark.parametrize("kind", lora_doubles.KINDS)
def test_a_step_releases_no_weights_and_sends_only_the_adapter(start, kind, tag, warned):
    engine, model = start(kind), adapted(on_meta())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    rollout = Rollout(engine.url)
    with torch.inference_mode():
        rollout.share_weights(model)
    trainer = offload(model, optimizer, tag=tag)
    trainer.pause()
    (warning,) = warned()
    assert "load it after share_weights()" in warning
    model.set_attn_implementation("eager")
    for _ in range(2):
        with rollout.step(model, trainer=trainer):
            assert "kv_cache" in engine.released and "weights" not in engine.released
            model(TOKENS.cuda(), labels=TOKENS.cuda()).loss.backward()
            optimizer.step()
            expected = copy.deepcopy(model).merge_and_unload().cpu().state_dict()
        assert_serves(engine, expected)
    assert not torch.equal(
        expected["model.layers.0.mlp.up_proj.weight"],
        engine.weights["model.layers.0.mlp.up_proj.weight"],
    )
    assert rollout.last_step["push"].bytes == 4 * model.get_nb_trainable_parameters()[0]
    assert engine.load_route not in engine.calls and not engine.backups
    assert torch.equal(model.lm_head.weight.cpu(), engine.weights["lm_head.weight"])  # not paused
    trainer.resume()


def test_the_engine_has_the_room_of_torchs_cache_while_it_loads_the_adapter(start, tag):
    engine = start()
    model, rollout = shared_model(engine)
    optimizer = torch.optim.AdamW(model.parameters())
    trainer = offload(model, optimizer, tag=tag)
    reserved = []
    engine.before["adapter"] = lambda: reserved.append(torch.cuda.memory_reserved())
    model.set_attn_implementation("eager")
    with rollout.step(model, trainer=trainer):
        model(TOKENS.cuda(), labels=TOKENS.cuda()).loss.backward()
        optimizer.step()
        torch.empty(64 * MiB, dtype=torch.uint8, device="cuda")
        with_cache = torch.cuda.memory_reserved()
    assert reserved[0] < with_cache - 32 * MiB
    assert _memory.is_paused(tag) and _memory.is_paused(f"{tag}.optimizer")
    paused = torch.cuda.memory_reserved()
    trainer.resume()
    assert torch.cuda.memory_reserved() >= paused + 64 * MiB


@pytest.mark.parametrize("load_fails", [False, True])
def test_the_trainer_leaves_while_the_engine_loads_the_adapter(start, tag, load_fails):
    engine = start()
    model, rollout = shared_model(engine)
    trainer = offload(model, tag=tag)
    if load_fails:
        engine.fail("adapter")
        with pytest.raises(RolloutError, match="gremlin"), rollout.step(model, trainer=trainer):
            pass
        assert _memory.is_paused(tag)
    engine.before["adapter"] = lambda: until(lambda: _memory.is_paused(tag), seconds=30)
    with rollout.step(model, trainer=trainer):
        expected = train(model)
    assert_serves(engine, expected)
    with pytest.raises(PausedMemoryError, match=r"paused at .*test_sharing\.py"):
        logits(model)
    trainer.resume()


@pytest.mark.parametrize("handler_raises", [False, True])
@pytest.mark.parametrize("moment", ["as the pause begins", "after the push"])
def test_a_signal_finds_no_trainer_that_is_half_paused(
    start, tag, monkeypatch, moment, handler_raises
):
    engine = start()
    model, rollout = shared_model(engine)
    trainer, saved = offload(model, tag=tag), []
    adapter = next(one for one in model.parameters() if one.requires_grad)
    expected = adapter.cpu()

    def signal_and_linger(_):
        monkeypatch.undo()
        if moment == "after the push":
            until(lambda: "pause trainer" in rollout.last_step, seconds=30)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        time.sleep(0.3)

    def save():
        trainer.resume()
        time.sleep(0.6)  # in which a pause that was not waited for would go on
        saved.append(adapter.cpu())

    def handler(*_):
        if handler_raises:
            raise KeyboardInterrupt
        save()

    monkeypatch.setattr(gradients, "drop_finished", signal_and_linger)
    with on_sigterm(handler):
        try:
            with rollout.step(model, trainer=trainer):
                pass
        except KeyboardInterrupt:
            assert _memory.is_paused(tag)
            save()
    assert len(saved) == 1 and torch.equal(saved[0], expected)
    assert _memory.is_paused(tag) != handler_raises
    trainer.resume()


def test_a_handler_inside_the_pools_can_resume_a_trainer_that_has_new_tensors(
    start, tag, monkeypatch
):
    engine = start()
    model, rollout = shared_model(engine)
    trainer, start_pause, resumed = offload(model, tag=tag), TrainerState.start_pause, []
    pausing, locked = threading.Event(), threading.Event()
    monkeypatch.setattr(gradients, "drop_finished", lambda _: pausing.set() or locked.wait(30))

    def start_and_be_interrupted(state):
        start_pause(state)
        assert pausing.wait(30)
        with pools.lock:  # as inside empty_cache()
            locked.set()
            resumed.append(trainer.resume())

    monkeypatch.setattr(TrainerState, "start_pause", start_and_be_interrupted)
    with rollout.step(model, trainer=trainer):
        model.late = torch.empty(MiB, device="cuda")
    assert resumed and not is_mapped(model.late)
    trainer.resume()


def test_an_adapter_that_cannot_be_paused_keeps_the_engine_released(start, tag, tmp_path):
    engine = start()
    model, rollout = shared_model(engine)
    trainer = offload(model, tag=tag)
    (tmp_path / "file").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMS_BACKUP", "disk")
        patch.setenv("TMS_DISK_BACKUP_DIR", str(tmp_path / "file"))
        with pytest.raises(BackupError), rollout.step(model, trainer=trainer):
            pass
    assert "kv_cache" in engine.released and logits(model).isfinite().all()
    with rollout.step(model, trainer=trainer):
        pass
    assert engine.admitting
    trainer.resume()


def test_an_adapters_optimizer_comes_back_with_the_model(start, tag, monkeypatch):
    model, rollout = shared_model(start())
    optimizer = torch.optim.AdamW(model.parameters())
    trainer = offload(model, optimizer, tag=tag)
    model.set_attn_implementation("eager")
    monkeypatch.delattr(_memory, "resume_async")
    for _ in range(2):
        with rollout.step(model, trainer=trainer):
            assert not _memory.is_paused(f"{tag}.optimizer")
            model(TOKENS.cuda(), labels=TOKENS.cuda()).loss.backward()
            optimizer.step()
    trainer._state.resume(late=False)


def test_the_replica_on_the_trainers_gpu_is_shared_and_another_is_released(start, tmp_path):
    far, near = start(model=llama(2)), start()
    far.gpus = ["another"]
    far.state.is_shared = lambda: False  # Both doubles have this process's one tag.
    rollout, model = (
        Rollout([far.url, near.url], checkpoint_dir=tmp_path, transport="disk"),
        on_meta(),
    )
    rollout.share_weights(model)
    model = adapted(model)
    with rollout.step(model):
        assert ["weights" in one.released for one in (far, near)] == [True, False]
        expected = train(model)
    for engine in far, near:
        assert_serves(engine, expected)


@pytest.mark.parametrize("kind", lora_doubles.KINDS)
def test_shared_weights_are_neither_released_nor_replaced_until_the_model_is_freed(start, kind):
    engine = start(kind)
    model, rollout = shared_model(engine)
    calls = [
        (rollout.release_memory_occupation, "could not free them"),
        (lambda: rollout.update_weights(llama(1).state_dict()), "only an adapter .* no module"),
        (lambda: rollout.step(llama(1)).__enter__(), "only an adapter .* no LoRA adapter"),
        (lambda: rollout.update_weights(adapted(llama(1))), "other values"),
        (lambda: rollout.update_weights(adapted(llama(), r=9)), "rank 9"),
    ]
    for call, message in calls:
        with pytest.raises(RolloutError, match=message):
            call()
        assert engine.admitting and not engine.released
    del model
    gc.collect()
    with rollout.step(llama(1)):
        assert "weights" in engine.released
    assert_serves(engine, llama(1).state_dict())


def first(model):
    return model.get_base_model().model.layers[0].self_attn.k_proj.weight


WRITES = {
    "merge_adapter": lambda model: model.merge_adapter(),
    "safe merge": lambda model: model.merge_and_unload(safe_merge=True),
    "merge_and_unload": lambda model: model.merge_and_unload(),
    "load_state_dict": lambda model: model.load_state_dict(copy.deepcopy(model).state_dict()),
    "unfreeze": lambda model: model.requires_grad_(),
    "cast": lambda model: model.half(),
    "move": lambda model: model.cpu(),
    "optimizer": lambda model: optimize(first(model), torch.optim.SGD),
    "foreach": lambda model: optimize(first(model), torch.optim.AdamW, foreach=True),
    "fused": lambda model: optimize(first(model), torch.optim.AdamW, fused=True),
    "init": lambda model: torch.nn.init.normal_(first(model)),
    "item of a view": lambda model: first(model).T.chunk(2)[1].__setitem__(0, 1),
    "state dict": lambda model: model.state_dict()["base_model.model.lm_head.weight"].zero_(),
    "out": lambda model: torch.neg(first(model), out=first(model).detach()),
    "operator": lambda model: torch.ops.aten.mul_.Scalar(first(model), 2),
    "max_norm": lambda model: torch.nn.functional.embedding(
        TOKENS.cuda(), first(model), max_norm=1
    ),
}
if torch.__version__ >= "2.14":  # The collectives of 2.11 ask no subclass.
    WRITES["broadcast"] = lambda model: torch.distributed.broadcast(first(model), 0)


def optimize(weight, kind, **options):
    weight.grad = torch.ones_like(weight)
    kind([weight], **options).step()


def test_the_usual_writes_are_errors_and_all_else_works(start, tmp_path):
    engine = start()
    model, _ = shared_model(engine)
    expected, output = train(model), logits(model)
    for name, write in WRITES.items():
        with pytest.raises(RuntimeError, match="shared with an engine"):
            write(model)
            pytest.fail(f"{name} was not refused")
    first(model).grad = None
    torch.testing.assert_close(logits(model.cuda().float()), output)

    copied = copy.deepcopy(model)
    assert {type(one) for one in copied.parameters()} == {torch.nn.Parameter}
    torch.testing.assert_close(logits(copied.merge_and_unload()), output, atol=1e-4, rtol=1e-4)
    torch.save(model.state_dict(), saved := io.BytesIO())
    loaded = torch.load(io.BytesIO(saved.getvalue()))
    assert all(torch.equal(one, loaded[name]) for name, one in model.state_dict().items())
    model.save_pretrained(tmp_path)
    restored = peft.PeftModel.from_pretrained(llama(), tmp_path, torch_device="cpu")
    torch.testing.assert_close(restored.merge_and_unload().state_dict(), expected)


def test_an_adapter_on_an_embedding_is_initialized_on_the_meta_device_too(start):
    engine = start()
    model = peft.get_peft_model(on_meta(), peft.LoraConfig(target_modules=["embed_tokens"]))
    rollout = Rollout(engine.url)
    rollout.share_weights(model)
    torch.testing.assert_close(logits(model), logits(llama()))
    expected = train(model)
    rollout.update_weights(model)
    assert_serves(engine, expected)


def test_an_engine_that_falls_asleep_after_its_offer_is_asked_again(start, saver):
    engine, route = start(), "memory_saver_answer"
    engine.before[route] = lambda: saver.resume("weights")
    engine.after[route] = lambda: len(engine.questions) == 1 and saver.pause("weights")
    model, _ = shared_model(engine)
    assert is_shared(first(model)) and engine.questions == ["offers"] * 2


def test_compiled_code_reads_a_read_only_weight():
    layer = torch.nn.Linear(4, 4)
    expected = layer(torch.ones(4))
    make_read_only(layer.weight)
    with no_dispatch_modes():
        output = torch.compile(layer, backend="aot_eager", fullgraph=True)(torch.ones(4))
    output.sum().backward()
    assert type(output) is torch.Tensor and torch.equal(output, expected)
    assert layer.weight.grad is None and layer.bias.grad.all()


def quantized():
    model = llama()
    model.lm_head.weight = torch.nn.Parameter(torch.zeros(64, 32, dtype=torch.int8), False)
    return model


def partly_frozen():
    model = on_meta()
    model.lm_head.requires_grad_(False)
    return model


def with_extra(kind, **options):
    model = on_meta()
    getattr(model, f"register_{kind}")(
        "extra", torch.nn.Parameter(torch.empty(1, device="meta")), **options
    )
    return model


REFUSED = {
    "different values in lm_head.weight": lambda: llama(1),
    "torch.bfloat16 in the model, and torch.float32 in the engine": lambda: on_meta().bfloat16(),
    "size mismatch": lambda: on_meta(intermediate_size=40),
    "extra: the engine has no use for it": lambda: with_extra("parameter"),
    "extra is on the meta device": lambda: with_extra("buffer", persistent=False),
    "lm_head.weight is quantized": quantized,
    "meta device but not frozen": partly_frozen,
    "another GPU than the model's cuda:1": lambda: llama().to("cuda:1"),
    "DoraLinearVariant": lambda: adapted(llama(), use_dora=True),
    "init_lora_weights=False has no effect": lambda: adapted(on_meta(), init_lora_weights=False),
    "--max-lora-rank is 8": lambda: adapted(on_meta(), r=16),
}


def assert_refused(engine, model, message, kind=RolloutError):
    def look():
        tensors = itertools.chain(model.parameters(), model.buffers())
        return [(type(one), one.device, one.data_ptr(), one.requires_grad) for one in tensors]

    before = look()
    with pytest.raises(kind, match=message) as caught:
        Rollout(engine.url).share_weights(model)
    assert look() == before and not engine.state.is_shared(), caught


@pytest.mark.fake
def test_a_model_that_cannot_be_shared_is_refused_and_nothing_changes(start, tag):
    engine = start()
    for message, make in REFUSED.items():
        assert_refused(engine, make(), message)
    trainer = offload(model := llama().cuda(), tag=tag)
    trainer.pause()
    assert_refused(engine, model, "paused", PausedMemoryError)
    trainer.resume()
    with pytest.raises(TypeError, match="takes a module"):
        Rollout(engine.url).share_weights(model.state_dict())


def test_an_engine_that_cannot_share_is_refused_and_nothing_changes(start, serve):
    assert_refused(start(ranks=2), on_meta(), "holds it sharded")
    assert_refused(start(plugin=False), on_meta(), "no sign of the plugin")
    assert_refused(start(limits=None), adapted(on_meta()), "--enable-lora")
    engine = start()
    engine.models[0].quant_method = object()
    assert_refused(engine, on_meta(), "the engine's model is quantized")
    engine.models = [lora_doubles.FusedModel(engine.weights, device="cuda")]
    assert_refused(engine, on_meta(), "outside the GPU memory of the tag")
    Rollout(engine.url).release_memory_occupation()
    assert_refused(engine, on_meta(), "weights are released")
    engine.drop_weights()
    assert_refused(engine, on_meta(), "weights are undefined")


YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 5e5}
FAMILIES = {
    "Llama": {"rope_parameters": YARN},
    "Qwen3": {"tie_word_embeddings": True},
    "Gemma3Text": {"layer_types": ["sliding_attention", "full_attention"]},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_meta_models_buffers_are_those_of_a_loaded_one(start, family):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 16, "vocab_size": 64}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = getattr(transformers, f"{family}Config")(**sizes, **FAMILIES[family])
    real = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
    for one in real, model:
        one.register_buffer("saved", torch.arange(4.0, device=one.device))
    Rollout(start(model=real).url).share_weights(model)
    buffers = {name: one.cpu() for name, one in model.named_buffers()}
    torch.testing.assert_close(buffers, dict(real.named_buffers()), rtol=0, atol=0)
    assert not is_shared(model.saved)


def test_weights_that_accelerate_has_untied_are_shared_as_one(start):
    engine = start(model=llama(tie_word_embeddings=True))
    with pytest.importorskip("accelerate").init_empty_weights():
        model = llama(tie_word_embeddings=True)
    model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.lm_head.weight))
    rollout = Rollout(engine.url)
    rollout.share_weights(model)
    torch.testing.assert_close(logits(model), logits(llama(tie_word_embeddings=True)))
    rollout.update_weights(adapted(model))


@pytest.fixture
def process():
    started = Remote()
    started.run("from tests.rlhf import doubles, lora_doubles\nfrom tms_integrations.rlhf import *")
    yield started
    started.kill()


def test_the_trainer_can_save_and_share_anew_after_the_engine_is_killed(start, process, tmp_path):
    weights = llama().state_dict()
    url = process.value("doubles.Server(lora_doubles.on_gpu(lora_doubles.Vllm, w)).url", w=weights)
    rollout, model = Rollout(url), adapted(on_meta())
    rollout.share_weights(model)
    rollout.update_weights(model)
    assert f"process {process.process.pid}" in str(_memory.stats())
    with pytest.raises(RolloutError), rollout.step(model):
        process.kill()
    (base := model.unload()).save_pretrained(tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, use_kernels=False
    ).state_dict()
    torch.testing.assert_close(saved, weights, rtol=0, atol=0)
    Rollout(start().url).share_weights(base)
    assert f"process {process.process.pid}" not in str(_memory.stats())
    assert is_shared(base.lm_head.weight)


def test_the_engine_can_release_again_after_the_trainer_is_killed_in_a_step(start, process, saver):
    engine = start()
    process.run(
        """
import torch
model = torch.nn.ModuleDict({"lm_head": torch.nn.Linear(32, 64, bias=False, device="meta")})
rollout = Rollout(url)
rollout.share_weights(model)
step = rollout.step()
step.__enter__()
""",
        url=engine.url,
    )
    with pytest.raises(MemorySaverError, match=f"process {process.process.pid}"):
        engine.state.require_unshared("release")
    process.kill()
    saver.pause("weights")
    saver.resume("weights")
    model, restarted = shared_model(engine)
    with restarted.step(model):
        expected = train(model)
    assert_serves(engine, expected)
