"""To an engine with LoRA turned on, only the adapter is pushed, and never onto a wrong base."""

import gc
import weakref
from unittest.mock import Mock

import pytest
import torch

from tests.rlhf import lora_doubles
from tests.rlhf.doubles import assert_holds
from tests.rlhf.peft_models import assert_serves, llama, peft, train, trained
from tms_integrations import offload
from tms_integrations._base.log import warn_once
from tms_integrations.rlhf import Rollout, RolloutError
from tms_integrations.rlhf._transports.adapters import AdapterByIpc


def config(**options):
    defaults = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj", "down_proj"]}
    return peft.LoraConfig(**defaults | options)


ADAPTER_BYTES = 2 * 4 * 4 * (4 * 32 + 48 + 32)  # of `config()`
BASE_BYTES = sum(one.nbytes for one in llama().parameters())


on_both = pytest.mark.parametrize("start", lora_doubles.KINDS, indirect=True)


@pytest.fixture
def start(request, serve, cpu_ipc):
    def start(seed=0, **options):
        return serve(
            getattr(request, "param", lora_doubles.Vllm)(llama(seed).state_dict(), **options)
        )

    return start


def step(rollout, model, **options):
    """Returns the bytes that were pushed."""
    with rollout.step(model, **options):
        pass
    return rollout.last_step["push"].bytes


def version(rollout):
    return rollout.generate([[1]], max_new_tokens=1)[0].weights_version


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("transport", ["ipc", "disk"])
@on_both
def test_each_step_sends_only_the_adapter(start, ranks, transport, tmp_path):
    engine, (model, _) = start(ranks=ranks), trained(config())
    rollout = Rollout(engine.url, transport=transport, checkpoint_dir=tmp_path, bucket_size=4096)
    for number in (1, 2):
        expected = train(model)
        assert step(rollout, model) == ADAPTER_BYTES
        assert_serves(engine, expected)
        assert version(rollout) == number
    assert_holds(engine, llama().state_dict())
    assert engine.questions == ["probe", "digests"]  # Each is asked only once.
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True},
        {"rank_pattern": {"q_proj": 7}, "alpha_pattern": {"v_proj": 3}},
        {"target_modules": ["embed_tokens", "up_proj"], "layers_to_transform": None},
        {"layers_to_transform": [1]},
    ],
    ids=["rslora", "patterns", "embedding", "one layer"],
)
def test_the_engine_serves_what_peft_would_merge(start, options):
    engine, (model, expected) = start(), trained(config(**options))
    Rollout(engine.url).update_weights(torch.compile(model))
    assert_serves(engine, expected)
    assert_holds(engine, llama().state_dict())


def test_active_adapters_are_added_up_and_a_disabled_one_adds_nothing(start):
    engine, (model, _) = start(), trained(config())
    rollout = Rollout(engine.url)
    rollout.update_weights(model)
    model.add_adapter("second", config(r=2, target_modules=["q_proj", "o_proj"]))
    model.add_adapter("unused", config(init_lora_weights=False))
    model.base_model.set_adapter(["default", "second"])
    expected = train(model)
    rollout.update_weights(lambda: model)
    assert_serves(engine, expected)
    assert_holds(engine, llama().state_dict())
    with model.disable_adapter():
        rollout.update_weights(model)
    assert_serves(engine, llama().state_dict())


def test_only_a_replica_with_another_base_gets_the_base_and_only_once(start):
    right, wrong = start(), start(seed=1)
    rollout, (model, expected) = Rollout([right.url, wrong.url]), trained(config())
    assert step(rollout, model) == ADAPTER_BYTES + BASE_BYTES
    assert step(rollout, model) == ADAPTER_BYTES
    assert wrong.load_route in wrong.calls and right.load_route not in right.calls
    for engine in right, wrong:
        assert_serves(engine, expected)
        assert version(Rollout(engine.url)) == 2


@on_both
def test_a_base_that_changes_on_either_side_is_sent_again(start):
    engine, (model, _) = start(), trained(config())
    rollout, weight = Rollout(engine.url), model.get_base_model().lm_head.weight
    rollout.update_weights(model)
    changes = [
        lambda: weight.data.copy_(weight.flip(0)),  # which torch's version counter does not see
        lambda: Rollout(engine.url).update_weights(llama(1)),
        lambda: rollout.release_memory_occupation(keep_weights=False),
    ]
    for change in changes:
        change()
        expected = train(model)
        assert step(rollout, model) == ADAPTER_BYTES + BASE_BYTES
        assert_serves(engine, expected)


def test_a_base_in_another_dtype_or_with_tied_weights_counts_as_the_same(serve, cpu_ipc):
    model = peft.get_peft_model(llama(tie_word_embeddings=True), config())
    held = dict(llama(tie_word_embeddings=True).bfloat16().named_parameters())
    engine = serve(lora_doubles.Vllm(held))
    assert step(Rollout(engine.url), model) == ADAPTER_BYTES


def test_a_base_that_cannot_be_sent_leaves_the_engine_as_it_was(serve, cpu_ipc):
    engine = serve(lora_doubles.Vllm(llama().state_dict(), backend=None, insecure=False))
    rollout, (model, expected) = Rollout(engine.url), trained(config())
    rollout.update_weights(model)  # An adapter needs neither setting.
    with pytest.raises(RolloutError, match=r"(?s)needs the model's base.*other values.*--weight-t"):
        rollout.update_weights(peft.get_peft_model(llama(1), config()))
    assert_serves(engine, expected)


@on_both
def test_a_whole_push_removes_the_adapter_also_from_a_new_rollout(start):
    engine, (model, _) = start(), trained(config())
    Rollout(engine.url).update_weights(model)
    step(Rollout(engine.url), llama(1))
    assert_serves(engine, llama(1).state_dict())


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_dora": True}, "DoraLinearVariant"),
        ({"r": 9}, "rank 9"),
        ({"target_modules": ["lm_head"]}, "no LoRA layers for lm_head"),
        ({"modules_to_save": ["norm"]}, "no plain LoRA layer"),
        ({}, "also trains lm_head.weight"),
    ],
)
def test_what_an_engine_cannot_serve_is_merged_with_a_warning(start, options, reason, warned):
    warn_once.cache_clear()
    engine, (model, _) = start(), trained(config(**options))
    model.lm_head.requires_grad_(not options)
    expected = train(model)
    step(Rollout(engine.url), model)
    assert_holds(engine, expected)
    assert engine.adapter is None and any(reason in one for one in warned())


def test_with_one_replica_that_has_lora_off_all_get_merged_weights(start):
    engines, (model, expected) = [start(), start(limits=None)], trained(config())
    step(Rollout([one.url for one in engines]), model)
    for engine in engines:
        assert_holds(engine, expected)


@on_both
def test_an_adapter_goes_by_disk_where_ipc_fails(start, tmp_path, monkeypatch):
    monkeypatch.setattr(lora_doubles.adapters, "_opened", lambda *_: 1 / 0)
    engine, (model, expected) = start(), trained(config())
    assert step(Rollout(engine.url, checkpoint_dir=tmp_path), model) == ADAPTER_BYTES
    assert_serves(engine, expected)


@pytest.mark.parametrize("when", ["before", "after"])
@on_both
def test_a_replica_whose_adapter_fails_stays_out_of_service_until_a_retry(start, when):
    good, bad = start(), start()
    (model, expected), urls = trained(config()), [good.url, bad.url]
    bad.fail("adapter", when=when)
    with pytest.raises(RolloutError, match="gremlin") as caught:
        step(Rollout(urls), model)
    assert list(caught.value.failures) == [1]
    assert_serves(good, expected)
    restarted = Rollout(urls)
    with pytest.raises(RolloutError, match="before new weights are pushed"):
        restarted.resume_memory_occupation()
    assert step(restarted, model) == ADAPTER_BYTES
    assert_serves(bad, expected)


@pytest.mark.parametrize("transport", ["ipc", "disk"])
def test_a_failed_push_leaves_no_reference_to_the_model(start, transport, tmp_path):
    engine, (model, _) = start(), trained(config())
    rollout = Rollout(engine.url, transport=transport, checkpoint_dir=tmp_path)
    engine.fail("adapter")
    with pytest.raises(RolloutError, match="gremlin"):
        step(rollout, model)
    model = weakref.ref(model)
    gc.collect()
    assert model() is None


def test_a_failed_trial_leaves_no_reference_to_the_model(start, tmp_path, monkeypatch):
    monkeypatch.setattr(lora_doubles.adapters, "_opened", lambda *_: 1 / 0)
    engine, (model, _) = start(), trained(config())
    step(rollout := Rollout(engine.url, checkpoint_dir=tmp_path), model)
    model = weakref.ref(model)
    gc.collect()
    assert model() is None and rollout.states[0].serving


def test_a_trial_that_failed_without_a_message_is_not_repeated(start, tmp_path, monkeypatch):
    trial = Mock(side_effect=RuntimeError())
    monkeypatch.setattr(AdapterByIpc, "_read_probe", trial)
    engine, (model, expected) = start(), trained(config())
    rollout = Rollout(engine.url, checkpoint_dir=tmp_path)
    for _ in range(2):
        step(rollout, model)
    assert_serves(engine, expected)
    assert trial.call_count == 1


@on_both
def test_a_failed_push_of_the_base_is_repeated(start):
    engine, (model, expected) = start(seed=1), trained(config())
    rollout = Rollout(engine.url, bucket_size=8192)
    engine.fail(engine.load_route, on_call=3)
    with pytest.raises(RolloutError, match="gremlin"):
        rollout.update_weights(model)
    assert not engine.admitting
    rollout.update_weights(model)
    assert_serves(engine, expected)


def test_an_offloaded_trainer_pushes_in_a_step_and_from_its_backup(start, tag):
    engine, (model, _) = start(), trained(config())
    rollout, trainer = Rollout(engine.url), offload(model, tag=tag)
    trainer.pause()
    with rollout.step(model, trainer=trainer):
        expected = train(model)
    assert_serves(engine, expected)
    other = start()
    Rollout(other.url).update_weights(model)
    assert_serves(other, expected)
    assert_holds(other, llama().state_dict())
