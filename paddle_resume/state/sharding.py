"""How each kind of sharding deals out a rank's parameters. A new kind is a new class here."""

from typing import Any, NamedTuple

import paddle
import xxhash
from paddle.base.framework import EagerParamBase
from paddle.distributed.fleet.meta_parallel.sharding import group_sharded_stage3

from paddle_resume.core.places import Span
from paddle_resume.errors import UnsupportedError, unsupported
from paddle_resume.state.wrappers import cores, flat_parameters, model_chain, optimizer_chain


class Member(NamedTuple):
    """The elements of a parameter that a flat tensor holds from `offset` on. The rest of that tensor is not its."""

    parameter: paddle.Tensor
    offset: int = 0
    span: Span | None = None  # None: the tensor is the parameter, or has its shape


class Holder(NamedTuple):
    """A tensor that the optimizer takes for a parameter, and keeps state for."""

    tensor: paddle.Tensor
    members: tuple[Member, ...]


def itself(parameter: paddle.Tensor) -> Holder:
    return Holder(parameter, (Member(parameter),))


def _padded(parameter: paddle.Tensor, start: int, stop: int) -> Member:
    return Member(parameter, span=(int(min(start, parameter.size)), int(min(stop, parameter.size))))


class Sharding:
    """By default, the optimizer steps the parameters themselves."""

    stage = 0
    degree = 1
    fuses_state = False
    keeps_gradients = False  # in buffers of its own, which must not be replaced

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper

    def parameters(self) -> list[paddle.Tensor]:
        """All that are optimized, by this rank or by others of its sharding group."""
        return flat_parameters(self._wrapper._parameter_list)

    def holders(self, core: Any) -> list[Holder]:
        return [itself(parameter) for parameter in flat_parameters(core._parameter_list)]

    def stale_gradients(self) -> str | None:
        """Say why Paddle steps with the gradients of an earlier batch in this set-up, if it does."""
        return None

    def summation_order(self) -> int | None:
        """Return a hash of whatever else than the layout decides how the ranks' gradients are rounded."""
        return None

    def weight(self, parameter: paddle.Tensor) -> tuple[paddle.Tensor, Member]:
        """The tensor that holds this rank's elements of a weight."""
        return parameter, Member(parameter)

    def settle(self) -> None:
        """Collective. Finish what an overlap option left pending, so that the weights are up to date."""
        if getattr(self._wrapper, "_broadcast_overlap", False) and paddle.device.get_device() != "cpu":
            paddle.device.synchronize()

    def prepare_load(self) -> None:
        """Have the holders ready, and no copy of a weight that a load would leave stale."""


class Unsharded(Sharding):
    def parameters(self) -> list[paddle.Tensor]:
        listed = (each for core in cores(self._wrapper).values() for each in flat_parameters(core._parameter_list))
        return list({id(parameter): parameter for parameter in listed}.values())


class NoOptimizer(Sharding):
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
    """Each parameter's state is whole on one rank. With tensor fusion, it lies in a flat buffer there."""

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
            return [itself(parameter) for parameter in owned]
        return [self._fused(buffer, owned) for buffer in wrapper._rank2fused[wrapper._sharding_rank]]

    @staticmethod
    def _fused(buffer: paddle.Tensor, parameters: list[paddle.Tensor]) -> Holder:
        inside = [parameter for parameter in parameters if parameter._is_shared_buffer_with(buffer)]
        offsets = [(parameter.data_ptr() - buffer.data_ptr()) // buffer.element_size() for parameter in inside]
        return Holder(
            buffer, tuple(Member(p, offset, (0, int(p.size))) for p, offset in zip(inside, offsets, strict=True))
        )


class SplitParam(Sharding):
    """Parameters lie padded in flat buffers, and each rank has the state of one slice of each buffer."""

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
            # step() averages over data parallel just the slices that have a gradient by then.
            wrapper._assign_slice_grad()

    def _build_pipeline_buffers(self) -> None:
        """With a pipeline's enable_sharding_comm_overlap, it is the first batch that makes them."""
        if not any(hasattr(parameter, "comm_buffer_ref") for parameter in self.parameters()):
            if not hasattr(self._model, "register_sharding_comm_overlap_hook"):
                raise unsupported(
                    "split_param with enable_sharding_comm_overlap on a model that is not wrapped",
                    "Pass the model as Fleet wrapped it, or leave that option out.",
                )
            self._model.register_sharding_comm_overlap_hook(self._optimizer)
        self._wrapper._collect_comm_buffers()


class Stage2(Sharding):
    """As stage 1, but the inner optimizer lists every parameter."""

    stage = 2
    keeps_gradients = True

    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper)
        self.degree = wrapper.world_size

    def parameters(self) -> list[paddle.Tensor]:
        return list(self._wrapper.local_params)

    def holders(self, core: Any) -> list[Holder]:
        owners = self._wrapper.param2rank
        return [itself(parameter) for parameter in self.parameters() if owners[parameter.name] == self._wrapper._rank]


class Stage3(Sharding):
    """Each rank has a flat, padded slice of every large weight and of its state. Small ones are replicas."""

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
        # Weights that stay whole share a buffer in the order of their generated names. Two ranks' sum has no order.
        whole = [each.name for each in self.parameters() if each.name not in self._wrapper._param2buffer]
        order = sorted(range(len(whole)), key=whole.__getitem__)
        return xxhash.xxh3_64_intdigest(repr(order).encode()) if self.degree > 2 else None

    def _holder(self, parameter: paddle.Tensor) -> Holder:
        tensor, member = self.weight(parameter)
        if tensor is parameter:
            return itself(parameter)
        # Each step makes such a stand-in anew, and the optimizer knows it by this name.
        stand_in = EagerParamBase(shape=tensor.shape, dtype=tensor.dtype, name=f"slice@{parameter.name}")
        tensor._share_buffer_to(stand_in)
        return Holder(stand_in, (member,))

    def weight(self, parameter: paddle.Tensor) -> tuple[paddle.Tensor, Member]:
        if parameter.name not in self._wrapper._param2buffer:
            return super().weight(parameter)
        start, stop = self._wrapper._param2buffer[parameter.name][self._wrapper._rank]
        tensor = parameter.fw_storage
        if tensor is None:  # the weight is gathered at the moment
            tensor = self._wrapper._task_flow.full_param[parameter.name][0]._slice(start, stop)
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
                # It was fetched ahead and not used, so it dates from before the last step.
                del flow.full_param[parameter.name]


_REFUSED = {"DistributedFusedLamb": "DistributedFusedLamb", "_ShardOptimizer": "auto parallel"}


def find(model: Any, optimizer: Any) -> Sharding:
    """The sharding in use. One whose pieces we cannot list, and would therefore save wrongly, is refused."""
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
