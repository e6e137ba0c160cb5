"""This module knows how each kind of sharding spreads weights and optimizer state over ranks.

To support a new kind, add a subclass of `Sharding`, and recognise it in `find`.
"""

from typing import Any, NamedTuple

import paddle
import xxhash
from paddle.base.framework import EagerParamBase
from paddle.distributed.fleet.meta_parallel.sharding import group_sharded_stage3

from paddle_resume.core.pieces import Span
from paddle_resume.errors import UnsupportedError, unsupported
from paddle_resume.state.tensors import view_of
from paddle_resume.state.wrappers import core_optimizers, flat_parameters, model_chain, optimizer_chain


class Member(NamedTuple):
    """A member is the elements `span` of a parameter, which a flat tensor holds from `offset` on."""

    parameter: paddle.Tensor
    offset: int = 0
    span: Span | None = None  # None if the tensor is the parameter itself, or has its shape


class Holder(NamedTuple):
    """A holder is a tensor that the optimizer steps and keeps state for: a parameter, a slice or a fused buffer."""

    tensor: paddle.Tensor
    members: tuple[Member, ...]


def whole_holder(parameter: paddle.Tensor) -> Holder:
    """Return the holder for a parameter that the optimizer steps as it is."""
    return Holder(parameter, (Member(parameter),))


def _padded(parameter: paddle.Tensor, start: int, stop: int) -> Member:
    """Return the member for a range of a padded parameter, without the padding."""
    return Member(parameter, span=(int(min(start, parameter.size)), int(min(stop, parameter.size))))


class Sharding:
    """A sharding says which tensors hold this rank's weights and state. By default, the parameters do."""

    stage = 0
    degree = 1
    fuses_state = False  # several parameters' state lies in one flat tensor
    keeps_gradients = False  # the wrapper keeps them in buffers of its own, which must not be replaced

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper

    def parameters(self) -> list[paddle.Tensor]:
        """Return all parameters that are optimized, by this rank or by others of its sharding group."""
        return flat_parameters(self._wrapper._parameter_list)

    def holders(self, core: Any) -> list[Holder]:
        """Return the tensors for which this rank's core optimizer keeps state."""
        return [whole_holder(parameter) for parameter in flat_parameters(core._parameter_list)]

    def stale_gradients(self) -> str | None:
        """Return why Paddle steps with the gradients of an earlier batch in this set-up, or None if it does not."""
        return None

    def summation_order(self) -> int | None:
        """Return a hash of anything beside the layout that decides how summed gradients are rounded, or None."""
        return None

    def weight(self, parameter: paddle.Tensor) -> tuple[paddle.Tensor, Member]:
        """Return the tensor that holds this rank's elements of a weight, and which elements those are."""
        return parameter, Member(parameter)

    def settle(self) -> None:
        """Start the collectives that an overlap option put off, which update the weights. Call on all ranks."""

    def prepare_load(self) -> None:
        """Create the holders if need be, and drop any copy of a weight that a load would leave stale."""

    def clear_padding(self) -> None:
        """Zero the padding of the gradients, which clear_grad() leaves as it is. Call it between two steps."""


class Unsharded(Sharding):
    """Without sharding, each rank has the state of all its parameters."""

    def parameters(self) -> list[paddle.Tensor]:
        listed = (
            each for core in core_optimizers(self._wrapper).values() for each in flat_parameters(core._parameter_list)
        )
        return list({id(parameter): parameter for parameter in listed}.values())


class NoOptimizer(Sharding):
    """Without an optimizer, there are only weights to save and load."""

    def __init__(self, model: Any) -> None:
        super().__init__(None)
        self._model = model

    def settle(self) -> None:
        hooks = (hook for layer in self._model.sublayers() for hook in layer._forward_pre_hooks.values())
        if any(getattr(hook, "__qualname__", "").startswith("DygraphShardingOptimizerV2.") for hook in hooks):
            raise UnsupportedError(
                "With enable_stage1_allgather_overlap, only the optimizer can bring the weights up to date. "
                "Pass it to ShardingIO, and use weights_only=True to leave its state out."
            )


class Stage1(Sharding):
    """In stage 1, each parameter's state is whole on one rank. With tensor fusion, it lies in a flat buffer there."""

    stage = 1

    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper)
        self.degree = wrapper._sharding_world_size
        self.fuses_state = bool(wrapper.tensor_fusion and wrapper.fuse_optimizer)
        self.keeps_gradients = bool(wrapper.tensor_fusion or wrapper.comm_overlap)

    def parameters(self) -> list[paddle.Tensor]:
        return list(self._wrapper._origin_parameter_list)

    def holders(self, core: Any) -> list[Holder]:
        wrapper = self._wrapper
        owned = wrapper._rank2params[wrapper._sharding_rank]
        if not self.fuses_state:
            return [whole_holder(parameter) for parameter in owned]
        return [self._fused(buffer, owned) for buffer in wrapper._rank2fused[wrapper._sharding_rank]]

    @staticmethod
    def _fused(buffer: paddle.Tensor, parameters: list[paddle.Tensor]) -> Holder:
        """Return the holder for a fused buffer, whose members are the parameters that share its memory."""
        inside = [parameter for parameter in parameters if parameter._is_shared_buffer_with(buffer)]
        offsets = [(parameter.data_ptr() - buffer.data_ptr()) // buffer.element_size() for parameter in inside]
        return Holder(
            buffer, tuple(Member(p, offset, (0, int(p.size))) for p, offset in zip(inside, offsets, strict=True))
        )


class SplitParam(Sharding):
    """With split_param, parameters lie padded in flat buffers, and each rank has the state of a slice of each."""

    stage = 1
    keeps_gradients = True

    def __init__(self, wrapper: Any, model: Any, optimizer: Any) -> None:
        super().__init__(wrapper)
        self.degree = wrapper._sharding_world_size
        self._model = model
        self._optimizer = optimizer

    def holders(self, core: Any) -> list[Holder]:
        return [
            Holder(
                self._wrapper._slice_params[name],
                (_padded(view._param, view._param_begin - view._index, view._param_end - view._index),),
            )
            for buffer in self._wrapper._comm_buffer_list
            for name, view in buffer._sharding_param_grad_view.items()
            if view._param_begin < view._param_end
        ]

    def stale_gradients(self) -> str | None:
        trained = (parameter for parameter in self.parameters() if not parameter.stop_gradient)
        if getattr(self._wrapper, "sd_release_grads", False) or all(hasattr(each, "main_grad") for each in trained):
            return None
        return (
            "Under split_param without master gradients, clear_grad() moves the gradients out of the buffer that the "
            "optimizer reads. Wrap the model in MixPrecisionLayer (--amp_master_grad), or zero each gradient in place"
        )

    def settle(self) -> None:
        for buffer in self._wrapper._comm_buffer_list:
            if not hasattr(buffer, "status"):  # this Paddle gathers all weights in step()
                continue
            if buffer.status is buffer.Status.SHARDED:
                buffer.sync_params()
            elif buffer.status is buffer.Status.SYNCING and buffer.sync_param_task is not None:
                buffer.sync_param_task.wait()
            buffer.status = buffer.Status.READY

    def prepare_load(self) -> None:
        wrapper = self._wrapper
        if not wrapper._comm_buffer_list:
            self._build_pipeline_buffers()
        for buffer in wrapper._comm_buffer_list:
            for name, view in buffer._sharding_param_grad_view.items():
                if view._param_begin < view._param_end:
                    view.fill_slice_param(wrapper._slice_params[name])
        if not getattr(wrapper, "sd_release_grads", False):
            # Over data parallel, step() averages only the slices that already have a gradient.
            wrapper._assign_slice_grad()

    def clear_padding(self) -> None:
        # Clipping by a norm of NaN spreads it to the padding, from where it would enter every later norm.
        for buffer in self._wrapper._comm_buffer_list:
            if buffer.grad_storage is not None and buffer.grad_storage._is_initialized():
                buffer.grad_storage.zero_()

    def _build_pipeline_buffers(self) -> None:
        """Build the buffers that a pipeline with enable_sharding_comm_overlap would make at its first batch."""
        if not any(hasattr(parameter, "comm_buffer_ref") for parameter in self.parameters()):
            if not hasattr(self._model, "register_sharding_comm_overlap_hook"):
                raise unsupported(
                    "split_param with enable_sharding_comm_overlap on a model that is not wrapped",
                    "Pass the model as Fleet wrapped it, or leave that option out.",
                )
            self._model.register_sharding_comm_overlap_hook(self._optimizer)
        self._wrapper._collect_comm_buffers()


class Stage2(Sharding):
    """In stage 2, state is spread as in stage 1, but the core optimizer lists every parameter."""

    stage = 2
    keeps_gradients = True

    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper)
        self.degree = wrapper.world_size

    def parameters(self) -> list[paddle.Tensor]:
        return list(self._wrapper.local_params)

    def holders(self, core: Any) -> list[Holder]:
        owners = self._wrapper.param2rank
        return [
            whole_holder(parameter) for parameter in self.parameters() if owners[parameter.name] == self._wrapper._rank
        ]


class Stage3(Sharding):
    """In stage 3, each rank has a flat, padded slice of each large weight and its state. Small ones are replicas."""

    stage = 3
    keeps_gradients = True

    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper)
        self.degree = wrapper._group.nranks

    def parameters(self) -> list[paddle.Tensor]:
        return flat_parameters(self._wrapper._ori_parameter_list)

    def holders(self, core: Any) -> list[Holder]:
        return [self._holder(parameter) for parameter in self.parameters()]

    def stale_gradients(self) -> str | None:
        if not (self._wrapper._param2buffer and isinstance(self._wrapper._ori_parameter_list[0], dict)):
            return None
        return (
            "Under sharding stage 3, an optimizer of parameter groups keeps the slices of its first step, with their "
            "gradients. Give the optimizer a plain list of parameters, or use stage 2"
        )

    def summation_order(self) -> int | None:
        # Whole weights share a buffer in the order of their generated names. With two ranks, order does not matter.
        whole = [each.name for each in self.parameters() if each.name not in self._wrapper._param2buffer]
        order = sorted(range(len(whole)), key=whole.__getitem__)
        return xxhash.xxh3_64_intdigest(repr(order).encode()) if self.degree > 2 else None

    def _holder(self, parameter: paddle.Tensor) -> Holder:
        tensor, member = self.weight(parameter)
        if tensor is parameter:
            return whole_holder(parameter)
        # Stage 3 makes such a stand-in at each step, and the optimizer keeps the slice's state under its name.
        stand_in = EagerParamBase(shape=tensor.shape, dtype=tensor.dtype, name=f"slice@{parameter.name}")
        tensor._share_buffer_to(stand_in)
        return Holder(stand_in, (member,))

    def weight(self, parameter: paddle.Tensor) -> tuple[paddle.Tensor, Member]:
        if parameter.name not in self._wrapper._param2buffer:
            return super().weight(parameter)
        start, stop = self._wrapper._param2buffer[parameter.name][self._wrapper._rank]
        tensor = parameter.fw_storage
        if tensor is None:  # the weight is gathered at the moment
            tensor = view_of(self._wrapper._task_flow.full_param[parameter.name][0], start, [stop - start])
        return tensor, _padded(parameter, start, stop)

    def prepare_load(self) -> None:
        wrapper = self._wrapper
        flow = wrapper._task_flow
        for parameter in wrapper._layer.parameters():
            if parameter.name not in wrapper._param2buffer or parameter.name not in flow.full_param:
                continue
            if (gathering := flow.full_param[parameter.name][1]) is not None:
                gathering.wait()
            if parameter.fw_storage is None:
                parameter.use_count = 1
                group_sharded_stage3._release_param([parameter], wrapper._param2buffer, wrapper._rank, flow)
            else:
                # The whole weight was prefetched and not used, so it dates from before the last step.
                del flow.full_param[parameter.name]


_REFUSED = {"DistributedFusedLamb": "DistributedFusedLamb", "_ShardOptimizer": "auto parallel"}


def find(model: Any, optimizer: Any) -> Sharding:
    """Return the sharding in use. Raise UnsupportedError for a kind whose state would be saved wrongly."""
    chain = [] if optimizer is None else optimizer_chain(optimizer)
    layers = {kind.__name__: layer for layer in (*model_chain(model), *chain) for kind in type(layer).__mro__}
    for layer in chain:
        if (update := vars(layer).get("update_slice")) is not None:
            layers["GroupShardedStage3"] = update.__self__
        if vars(layer).get("offload"):
            raise unsupported('--sharding "offload"', "Use --offload_optim.")
        if vars(layer).get("enable_fuse_optimizer_states"):
            raise unsupported("enable_fuse_optimizer_states")
    for name in layers.keys() & _REFUSED.keys():
        raise unsupported(_REFUSED[name])
    if any(parameter.is_dist() for parameter in model.parameters()):
        raise unsupported("auto parallel")

    for name, kind in (("GroupShardedStage3", Stage3), ("GroupShardedOptimizerStage2", Stage2)):
        if name in layers:
            return kind(layers[name])
    if any(hasattr(parameter, "fw_storage") for parameter in model.parameters()):
        raise UnsupportedError("With sharding stage 3, pass the model as group_sharded_parallel returned it.")
    if "DygraphShardingOptimizerV2" in layers:
        return SplitParam(layers["DygraphShardingOptimizerV2"], model, optimizer)
    if "DygraphShardingOptimizer" in layers:
        return Stage1(layers["DygraphShardingOptimizer"])
    return NoOptimizer(model) if optimizer is None else Unsharded(optimizer)
