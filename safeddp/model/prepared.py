"""`prepare`: the device, synchronized batch norm, plain inputs and DDP, in the order that works."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from safeddp.compat.torch_names import BUFFER_OPTIONS, DDP_OPTIONS
from safeddp.distributed import collectives, ranks
from safeddp.errors import SafeDDPError
from safeddp.model import progress, steps
from safeddp.model.batchnorm import convert_sync_batchnorm
from safeddp.model.buffers import Buffers, from_monai
from safeddp.model.changes import Changes
from safeddp.model.gradients import after_backward, missing_indices, when_reached
from safeddp.model.plain import require_module, with_plain_inputs
from safeddp.model.reducer import only_trainable
from safeddp.model.wrapper import Wrapper
from safeddp.patching import protections
from safeddp.patching.dynamo import runs_eagerly
from safeddp.utils.messages import some, user_line, warn
from safeddp.utils.tree import tensors_in


class Undistributed(Wrapper):
    """A prepared model that has no group, or no gradients to share."""

    _is_alone = False  # in a group of its own, within a larger job

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.training = module.training
        self._finish_building()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._finish_building()

    @runs_eagerly(callees_too=False)
    def forward(self, /, *args: object, **kwargs: object) -> Any:
        if self.module.training and torch.is_grad_enabled() and ranks.has_group():
            self._require_frozen()
        (args, kwargs), finish_moving = self._start_moving(args, kwargs)
        try:
            return self.module(*args, **kwargs)
        finally:
            finish_moving()

    def no_sync(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _run_with_grad(self, call: Callable[[], Any]) -> Any:
        output = call()
        if self.module.training and _with_graph(output):
            self._require_frozen()
        return output

    def _check_step(self, stepped: Callable[[], set[int]]) -> None:
        self._require_frozen(stepped)

    @runs_eagerly(callees_too=True)
    def _require_frozen(self, stepped: Callable[[], set[int]] | None = None) -> None:
        if self._is_alone or ranks.world()[1] == 1:
            return
        trainable = {name: each for name, each in self.module.named_parameters() if each.requires_grad}
        if trainable and stepped is not None:
            ids = stepped()
            trainable = {name: each for name, each in trainable.items() if id(each) in ids and each.grad is not None}
        if trainable:
            raise SafeDDPError(
                f"On rank {ranks.world()[0]}, {some(list(trainable), 4)} can now be trained, but this model was wholly "
                "frozen at prepare(), or prepared before the group was up. So it has no DDP, and its gradients are not "
                f"all-reduced.\n  {user_line()}\nAfter unfreezing, call model = safeddp.prepare(safeddp.unwrap(model))."
            )


def _with_graph(output: object) -> list[torch.Tensor]:
    # Also those in other objects, such as the distribution that a VAE returns.
    return [tensor for tensor in tensors_in(output, within_objects=3) if tensor.grad_fn is not None]


class Distributed(Wrapper, DistributedDataParallel):
    """DDP that never communicates in evaluation, where the ranks may have different numbers of batches."""

    def __init__(self, module: nn.Module, **options: Any) -> None:
        given = [options.pop(name, None) for name in BUFFER_OPTIONS]
        if any(each not in (None, True) for each in given):
            options[next(name for name in BUFFER_OPTIONS if name in DDP_OPTIONS)] = False
        with _dead_parameters_frozen(module):
            super().__init__(module, **options)
            self._follow_gradients()
        self.training = module.training
        self._finish_building()

    def __setstate__(self, state: dict[str, Any]) -> None:
        with _dead_parameters_frozen(state["_modules"]["module"]):
            super().__setstate__(state)
            self._follow_gradients()
        self._finish_building()

    def _follow_gradients(self) -> None:
        self._reduced_names: list[str] = []  # of the parameters that are all-reduced, kept up to date by the next line
        self._changes = Changes(self, never_used=dead_cross_attention(self.module))
        self._gradients = self._changes.reducer.gradients
        self._went_around: set[str] = set()  # parameters that were stepped on gradients which DDP had not averaged
        # As in DDP, a model that begins with no buffers never shares any.
        shares = self.modules_buffers and all(vars(self).get(name) is not False for name in BUFFER_OPTIONS)
        self._shared_buffers = Buffers(self.module, self.parameters_to_ignore) if shares else None
        progress.note_model(self)

    def _register_builtin_comm_hook(self, comm_hook_type: object) -> None:
        super()._register_builtin_comm_hook(comm_hook_type)
        self._changes.reducer.builtin_hook = comm_hook_type  # DDP keeps no record of it

    @runs_eagerly(callees_too=True)
    def will_sync_module_buffers(self) -> bool:
        # Under Join, a rank that has finished mirrors DDP's own sequence of collectives, so that must stay.
        return self._join_config.enable and super().will_sync_module_buffers()

    @runs_eagerly(callees_too=False)
    def forward(self, /, *args: object, **kwargs: object) -> Any:
        (args, kwargs), finish_moving = self._start_moving(args, kwargs)
        try:
            if not torch.is_grad_enabled():
                return self.module(*args, **kwargs)
            self._changes.before_call()
            self._changes.follow_cast()
            self._share_before_forward()
            return super().forward(*args, **kwargs)
        finally:
            finish_moving()

    @runs_eagerly(callees_too=False)
    def _pre_forward(self, /, *args: object, **kwargs: object) -> Any:
        had_rebuilt = getattr(self, "_has_rebuilt_buckets", False)
        try:
            inputs = super()._pre_forward(*args, **kwargs)
        except RuntimeError as error:
            self._name_unused_parameters(error)
            raise
        if getattr(self, "_has_rebuilt_buckets", False) != had_rebuilt:
            self._changes.reducer.note_views()  # which lets go of the old buckets
        return inputs

    @runs_eagerly(callees_too=True)
    def _post_forward(self, output: object) -> Any:
        output = super()._post_forward(output)
        self._gradients.forward_ran()
        self._changes.after_call(partial(_with_graph, output))
        if self._shared_buffers and self.require_backward_grad_sync:
            # After backward too, for an evaluation before the next forward. Now is too early: backward may read them.
            outputs = [each for each in tensors_in(output) if each.requires_grad]
            self._shared_buffers.is_due = not outputs
            when_reached(outputs, self._share_after_backward)
        return output

    def _share_after_backward(self) -> None:
        if self._shared_buffers:
            self._shared_buffers.is_due = True
        after_backward(self._share_buffers)

    @runs_eagerly(callees_too=True)
    def _share_buffers(self) -> None:
        is_due = self.module.training and not self._join_config.enable
        if is_due and self._shared_buffers and (buffers := self._shared_buffers.tensors()):
            self._distributed_broadcast_coalesced(buffers, self.broadcast_bucket_size)

    @runs_eagerly(callees_too=True)
    def _share_before_forward(self) -> None:
        """As DDP does, since the script may have changed them. But not between two forwards of one backward."""
        if (buffers := self._shared_buffers) and self.module.training and (buffers.refresh() or buffers.is_due):
            buffers.is_due = False
            self._share_buffers()

    @runs_eagerly(callees_too=False)
    def _run_with_grad(self, call: Callable[[], Any]) -> Any:
        self._changes.before_call()
        with self._gradients.inside_method():
            output = progress.watching(self, call)
        if not (results := _with_graph(output)):
            return output
        self._changes.follow_cast()  # only now, since one rank may call a method that saves the model from the CPU
        if self._gradients.needs_forward:
            self._pre_forward(None)
            return self._post_forward(output)
        self._changes.after_call(lambda: results)
        self._gradients.reduce_backward_of(results)
        return output

    def _note_new(self, name: str, parameters: list[nn.Parameter]) -> None:
        if self.process_group.size() > 1 and not self._gradients.holds(parameters):
            warn(
                f"DDP does not know the new parameters in {name!r}, so each rank would train its own. Next, call "
                "model = safeddp.prepare(safeddp.unwrap(model))."
            )

    def _check_step(self, stepped: Callable[[], set[int]]) -> None:
        self._changes.check_step(stepped)
        if error := self._gradients.left_waiting(stepped):
            self._name_unused_parameters(error)
        if (names := self._gradients.take_local(stepped)) and self.process_group.size() > 1:
            self._went_around.update(names)
            if (session := ranks.session()) is not None and session.compares_weights(self):
                return  # the check ends the job if they differ, which they do not after a weight penalty
            warn(
                f"This step uses gradients that went around DDP, for {some(names, 4)}. Unless the script averages "
                "them itself, each rank trains its own model. Compute each backward()'s loss from what the prepared "
                "model or one of its methods returns, not from `.module` or a submodule."
            )

    def _name_unused_parameters(self, error: RuntimeError) -> None:
        names = [self._gradients.names[index] for index in missing_indices(error)]
        if names and not self.find_unused_parameters:
            advice = no_gradient_advice(names, "prepare()", "prepare")
            raise SafeDDPError(f"On rank {ranks.world()[0]}, {advice}") from None


def no_gradient_advice(names: Sequence[str], moment: str, wrapper: str) -> str:
    return (
        f"these parameters got no gradient in the last step: {some(names, 20)}. DDP waits for all of them, so that "
        "step's gradients were not averaged. If they are never used, remove them or call requires_grad_(False) on "
        f"them before {moment}. If only some steps use them, call {wrapper}(model, find_unused_parameters=True)."
    )


def dead_cross_attention(model: nn.Module) -> tuple[str, ...]:
    """Return the prefixes of the parameters that MONAI's TransformerBlock builds and never uses.

    https://github.com/Project-MONAI/MONAI/issues/8845
    """
    return tuple(
        f"{path}.{part}.".lstrip(".")
        for path, layer in model.named_modules(remove_duplicate=False)
        if from_monai(layer, "TransformerBlock") and not layer.with_cross_attention
        for part in ("norm_cross_attn", "cross_attn")
    )


def _dead_parameters_frozen(model: nn.Module) -> AbstractContextManager[None]:
    """Hide them from DDP, which would wait for their gradients."""
    prefixes = dead_cross_attention(model)
    return only_trainable([each for name, each in model.named_parameters() if name.startswith(prefixes)], chosen=())


def prepare(model: nn.Module, *, sync_batchnorm: bool = True, **ddp_kwargs: Any) -> nn.Module:
    """Collective. Move `model` to this rank's device, synchronize its batch norm, strip its inputs and wrap it in DDP.

    `model` is changed in place. At every world size the result's `.module` is `model`, attributes are read and set on
    it, its own methods train as `forward` does, and the inputs of `forward` are moved to its device.

    Args:
        model: The network, not yet wrapped for parallel training.
        sync_batchnorm: Compute batch norm's statistics over all ranks' batches.
        ddp_kwargs: Options of `DistributedDataParallel`, such as `find_unused_parameters=True`.

    Example:
        model = safeddp.prepare(SwinUNETR(in_channels=1, out_channels=3))
        optimizer = torch.optim.AdamW(model.parameters())
    """
    require_module(model, "prepare")
    collectives.require_allowed("prepare()")
    if any(isinstance(layer, (Wrapper, DistributedDataParallel, nn.DataParallel)) for layer in model.modules()):
        raise SafeDDPError("This model is wrapped for parallel training already, whole or in part. Use safeddp.unwrap.")
    unknown = [name for name in ddp_kwargs if name not in (*DDP_OPTIONS, *BUFFER_OPTIONS)]
    if unknown:  # without a group DDP never sees them, and the misspelling would only show on the cluster
        raise SafeDDPError(f"prepare() got {some(unknown)}, which DistributedDataParallel does not take.")

    device = ranks.context().device
    if device.type == "cuda":
        torch.cuda.set_device(device)  # a script that made its own group may not have
        ddp_kwargs.setdefault("device_ids", [device.index])
    model.to(device)
    if sync_batchnorm:
        convert_sync_batchnorm(model, ddp_kwargs.get("process_group"))
    with_plain_inputs(model)
    if ranks.world()[1] > 1:  # for a script that made its own group
        protections.apply("unjoined_step_warning", steps.check_steps)
    if ranks.has_group() and any(parameter.requires_grad for parameter in model.parameters()):
        return Distributed(model, **ddp_kwargs)
    prepared = Undistributed(model)
    if ranks.world()[1] > 1:  # DDP refuses a frozen model, but its weights should be rank 0's all the same
        group = ddp_kwargs.get("process_group")
        prepared._is_alone = torch.distributed.get_world_size(group) == 1
        for tensor in (*model.parameters(), *model.buffers()):
            received = tensor.data.contiguous()
            torch.distributed.broadcast(received, group=group, group_src=0)
            tensor.data.copy_(received)
    return prepared


def unwrap(model: nn.Module) -> nn.Module:
    """Return the user's model from under DDP, `torch.compile` and `prepare`, in any stacking.

    Args:
        model: Any module. One that is not wrapped comes back as it is.

    Example:
        network = safeddp.unwrap(model)
        torch.jit.script(network).save("model.ts")
    """
    require_module(model, "unwrap")
    while True:
        if isinstance(model, (Undistributed, DistributedDataParallel, nn.DataParallel)):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model
