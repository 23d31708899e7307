"""`Rollout.share_weights`. Everything that can fail comes before the model is touched."""

import collections
import contextlib
import traceback
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tms_integrations import _memory
from tms_integrations._base.log import logger
from tms_integrations._engines.client.questions import ask_about
from tms_integrations._engines.digests import digests
from tms_integrations._engines.wording import printable, some_of
from tms_integrations._torch import distributed, read_only
from tms_integrations._torch.gpus import gpu_uuid
from tms_integrations._torch.tensors import own_storage
from tms_integrations.errors import MemorySaverError, PausedMemoryError
from tms_integrations.rlhf._lora import meta
from tms_integrations.rlhf._lora.errors import CannotShareError
from tms_integrations.rlhf._lora.model import AdaptedModel
from tms_integrations.rlhf._replica import Replica


class _Wanted(NamedTuple):
    """One of the engine's tensors, and the model's that are to get it. Ties make them several."""

    tensors: dict[str, torch.Tensor]
    device: torch.device

    @property
    def name(self) -> str:
        return next(iter(self.tensors))


@torch.inference_mode(False)  # A backward pass cannot use tensors that were made in that mode.
def share(module: torch.nn.Module, replicas: Sequence[Replica]) -> None:
    try:
        shared, others = _new_values(module, replicas)
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # Or the error would hold the engine's weights.
        raise
    for tensor, values in (*shared, *others):
        read_only.give_memory(tensor, values)
    for tensor, _ in shared:
        read_only.make_read_only(tensor)
    _memory.trim()


_Changes = list[tuple[torch.Tensor, torch.Tensor]]  # each of the model's tensors, with its values


def _new_values(module: torch.nn.Module, replicas: Sequence[Replica]) -> tuple[_Changes, _Changes]:
    """For the parameters that are to be shared, and for all else that is not on a GPU yet."""
    if not torch.cuda.is_available():
        raise CannotShareError("the trainer's process has no GPU")
    model, tensors = AdaptedModel(module), _all_tensors(module)
    _require_plain(tensors)
    if model.layers and (obstacle := model.obstacle_in(one.traits for one in replicas)):
        raise CannotShareError(f"a step could then push only the adapter, but {obstacle}")
    in_use = (one.device for one in tensors.values() if one.is_cuda)
    gpu = next(in_use, torch.device("cuda", torch.cuda.current_device()))
    wanted = _wanted(model, gpu)
    loaded = {id(tensor) for one in wanted for tensor in one.tensors.values()}
    views = _views_of_any(wanted, replicas)
    made = meta.computed_buffers(module, loaded)
    adapters = meta.new_adapters(module, model.layers.values())
    made |= adapters

    shared: _Changes = []
    others, different = [], []
    for one, view in zip(wanted, views, strict=True):
        for name, tensor in _each_once(one.tensors).items():
            if not tensor.is_meta and digests([tensor]) != digests([view]):
                different.append(name)
            if isinstance(tensor, torch.nn.Parameter):
                shared.append((tensor, view))
            else:
                others.append((tensor, view.clone()))  # A buffer may be written to.
    if different:
        raise CannotShareError(
            f"the model and the engine have different values in {some_of(different)}. Give them "
            "the same checkpoint, or make the model on the meta device to take the engine's"
        )
    for tensor in tensors.values():
        if id(tensor) in made or (tensor.is_cpu and id(tensor) not in loaded):
            others.append((tensor, made.get(id(tensor), tensor).detach().to(gpu)))
    if adapters:
        logger.warning(
            "the adapter was on the meta device, so it starts from peft's first values. To go on "
            "from a saved one, load it after share_weights()"
        )
    return shared, others


def _all_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and buffers, and any other attribute that is on the meta device."""
    found = dict(module.named_parameters()) | dict(module.named_buffers())
    for path, one in module.named_modules():
        for name, value in vars(one).items():
            if isinstance(value, torch.Tensor) and value.is_meta:
                found[f"{path}.{name}"] = value
    return _each_once(found)


def _each_once(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return dict({id(one): (name, one) for name, one in tensors.items()}.values())


def _require_plain(tensors: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        if distributed.local_shard(tensor) is not None:
            raise CannotShareError(f"{name} is sharded, and each rank has to hold the whole base")
        if not tensor.is_meta and (segment := _memory.segment_at(tensor.data_ptr())):
            _memory.require_active(segment.tag, f"share {name}")
        if isinstance(tensor, torch.nn.Parameter):
            plain = type(tensor) in (torch.nn.Parameter, read_only.ReadOnly)
            floats = tensor.is_floating_point() and tensor.element_size() > 1
            if not (plain and floats and own_storage(tensor) is not None):
                kind = f"a {type(tensor).__name__} of {tensor.dtype}"
                raise CannotShareError(f"{name} is quantized, or not a plain parameter: {kind}")


def _wanted(model: AdaptedModel, gpu: torch.device) -> list[_Wanted]:
    """The frozen parameters, and the checkpoint's buffers that have no values yet."""
    parameters = {n: one for n, one in model.base.items() if isinstance(one, torch.nn.Parameter)}
    frozen = {name: one for name, one in parameters.items() if not one.requires_grad} or parameters
    if not frozen:
        raise CannotShareError("the model has no parameters")
    if empty := [name for name in parameters if name not in frozen and parameters[name].is_meta]:
        raise CannotShareError(f"these are on the meta device but not frozen: {some_of(empty)}")
    buffers = {n: one for n, one in model.base.items() if n not in parameters and one.is_meta}
    ties, groups = model.ties(), collections.defaultdict[int, dict[str, torch.Tensor]](dict)
    for name, tensor in (frozen | buffers).items():
        groups[ties.get(id(tensor), id(tensor))][name] = tensor
    return [
        _Wanted(group, next((one.device for one in group.values() if one.is_cuda), gpu))
        for group in groups.values()
    ]


def _views_of_any(wanted: Sequence[_Wanted], replicas: Sequence[Replica]) -> list[torch.Tensor]:
    """From the first replica that can share everything."""
    reasons = []
    for replica in replicas:
        try:
            # An idle engine may fall asleep just after its answer. A second question wakes it.
            with contextlib.suppress(PausedMemoryError):
                return _memory.import_tensors(_offers_of(wanted, replica))
            return _memory.import_tensors(_offers_of(wanted, replica))
        except (CannotShareError, MemorySaverError) as error:
            reasons.append(f"\n  {replica.name}: {error}")
    raise CannotShareError("".join(reasons) or "this Rollout was given no engine")


def _offers_of(wanted: Sequence[_Wanted], replica: Replica) -> list[Any]:
    gpus = {device: gpu_uuid(device) for device in {one.device for one in wanted}}
    _require_ready(replica, gpus)
    tensors = {name: tensor for one in wanted for name, tensor in one.tensors.items()}
    answers = ask_about(replica.client, "offers", tensors)
    offers, refused = [], collections.defaultdict[str, list[str]](list)
    for one in wanted:
        replies = [reply for name in one.tensors for reply in answers[name].items()]
        near = [reply for rank, reply in replies if replica.traits.gpus[rank] == gpus[one.device]]
        if usable := [reply for reply in near if not isinstance(reply, str)]:
            offers.append(usable[0])
        elif replies:
            refused[near[0] if near else "the engine holds it on another GPU"].append(one.name)
        else:
            refused["the engine has no use for it"].append(one.name)
    if refused:
        reasons = (f"{some_of(names)}: {printable(reason)}" for reason, names in refused.items())
        raise CannotShareError("; ".join(reasons))
    return offers


def _require_ready(replica: Replica, gpus: Mapping[torch.device, str]) -> None:
    if not replica.traits.verifies:
        raise CannotShareError("it shows no sign of the plugin: pass --enable-memory-saver")
    if not replica.traits.gpus:
        raise CannotShareError("a pipeline tells its GPUs only while it runs no request")
    if absent := [str(device) for device in gpus if gpus[device] not in replica.traits.gpus]:
        where = "GPU" if replica.location.on_this_host else "host"
        raise CannotShareError(f"it runs on another {where} than the model's {some_of(absent)}")
    if replica.base_id is None:
        raise CannotShareError("its weights are undefined or half-updated. Push the base first")
    if "weights" in replica.state.released:
        raise CannotShareError("its weights are released. Call resume_memory_occupation() first")
