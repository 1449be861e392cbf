"""Gives CUDA tensors their values. Each operator runs twice: CUDA's own for its checks, dtypes and strides, and
then the CPU's over the same memory."""

import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.attention.varlen
from torch import Tensor

from megaloom.core import torch_private
from megaloom.core.device.hardware import gpu_generator
from megaloom.core.device.streams import synchronize
from megaloom.core.randomness import seeded
from megaloom.core.torch_private import OpOverload, schema_of, tree_leaves, tree_map_only
from megaloom.tools.cuda_stand_in import driver, nccl
from megaloom.tools.cuda_stand_in.driver import BeyondStandIn, on_host
from megaloom.tools.cuda_stand_in.rules import RULES
from megaloom.tools.cuda_watch.operators import CudaOperators, devices_in

_NO_KERNEL = {"_local_scalar_dense", "record_stream", "is_pinned", "_pin_memory", "resize_", "set_"}
_NO_KERNEL |= {"_unsafe_view", "_fused_sdp_choice", "is_same_size", "_has_compatible_shallow_copy_type"}
_UNWRITTEN = re.compile(r"(new_)?empty")
_OF_OTHER_LIBRARIES = re.compile(r"_fft_|_?linalg_(?!vector_norm|cross)|cholesky|triangular_solve")
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def install() -> None:
    # cuDNN can't start without a GPU, so flash attention is checked where a GPU may choose cuDNN's.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cudnn.enabled = False
    torch_private.replace("should_use_cudnn", lambda index: False)
    # Printing turns modes off.
    text_of, plain = torch_private.tensor_text, (Tensor, torch.nn.Parameter)
    torch_private.replace(
        "tensor_text",
        lambda x, **options: text_of(x.cpu() if type(x) in plain and x.is_cuda else x, **options),
    )
    _Values().__enter__()


class _Values(CudaOperators):
    def handle_elsewhere(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator.namespace == "c10d" and "barrier" not in operator.name():
            nccl.refuse_if_posing(args)
        return operator(*args, **kwargs)

    def handle(self, operator: OpOverload, device: torch.device, args: Any, kwargs: dict[str, Any]) -> Any:
        name = operator.overloadpacket.__name__
        if operator.namespace == "c10d":
            return operator(*on_host(args), **kwargs)
        if operator.is_view or torch.Tag.inplace_view in operator.tags or name in _NO_KERNEL:
            return operator(*args, **kwargs)
        if _UNWRITTEN.match(name):
            with driver.checks_only():
                result = operator(*args, **kwargs)
            if result.is_cuda and result.is_floating_point():
                on_host(result).fill_(torch.nan)  # So that reading it shows.
            return result
        if _is_sized_by_values(operator, args, kwargs):
            synchronize(device)
            return _on_cpu_alone(operator, device, args, kwargs)
        if _OF_OTHER_LIBRARIES.match(name):
            return _on_cpu_alone(operator, device, args, kwargs)

        with _drawing_from(operator, device, kwargs):
            with driver.checks_only():
                results = operator(*args, **kwargs)
            _fill(results, _compute(operator, results, args, kwargs))
        is_async = kwargs.get("non_blocking") or (name == "copy_" and args[2:] == (True,))
        if is_async and results.is_cpu and results.is_pinned() and results.is_contiguous():
            driver.hold_back(results)
        return results


def _is_sized_by_values(operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
    """CUDA's own would go by numbers that no kernel has written."""
    name = operator.overloadpacket.__name__
    if name in _INDEXING:
        masks = [index for index in args[1] if index is not None and index.dtype in (torch.bool, torch.uint8)]
        is_fill = name != "index" and len(masks) == 1 and args[2].is_cpu and args[2].numel() == 1
        return any(mask.is_cuda for mask in masks) and not is_fill
    if name == "masked_scatter_backward":  # It selects by the mask, and has no tag that says so.
        return True
    tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    return not tags.isdisjoint(operator.tags) and kwargs.get("output_size") is None


def _on_cpu_alone(operator: OpOverload, device: torch.device, args: Any, kwargs: dict[str, Any]) -> Any:
    operands = args[:1] if operator.overloadpacket.__name__ in _INDEXING else args
    if other := {each for each in devices_in(operands) if each != device}:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found {device} and {other.pop()}."
        )

    def on_device(computed: Tensor) -> Tensor:
        result = torch.empty_like(computed, device=device)
        on_host(result).copy_(computed)
        return result

    computed = operator(*on_host(args), **{key: on_host(value) for key, value in kwargs.items()})
    return args[0] if schema_of(operator).is_mutable else tree_map_only(Tensor, on_device, computed)


def _drawing_from(
    operator: OpOverload, device: torch.device, kwargs: dict[str, Any]
) -> AbstractContextManager[None]:
    """The CPU draws from the state of CUDA's generator, which CUDA's operator then moves on."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return nullcontext()
    generator = kwargs.get("generator") or gpu_generator(device)
    if generator.device.type != "cuda":
        return nullcontext()  # CUDA's operator refuses it.
    return seeded(generator.initial_seed(), generator.get_offset())


def _compute(operator: OpOverload, results: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args = on_host(args)
    kwargs = {key: None if key == "generator" else on_host(value) for key, value in kwargs.items()}
    if operator in RULES:
        declared = schema_of(operator).arguments
        named = {each.name: each.default_value for each in declared}
        named |= {each.name: value for each, value in zip(declared, args, strict=False)}
        return RULES[operator](on_host(results), **named | kwargs)
    try:
        return operator(*args, **kwargs)
    except RuntimeError as error:
        if operator.overloadpacket.__name__ == "_assert_async":
            raise
        # CUDA took these arguments. The CPU has fewer kernels in 16 bits, and takes fewer mixtures.
        args, kwargs = tree_map_only(Tensor, _widened, (args, kwargs))
        try:
            return operator(*args, **kwargs)
        except NotImplementedError:
            raise BeyondStandIn(str(operator)) from error


def _widened(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def _fill(results: Any, computed: Any) -> None:
    for result, value in zip(tree_leaves(results), tree_leaves(computed), strict=False):
        # The two devices keep different things for the backward pass, and leave the others empty.
        is_shared = isinstance(result, Tensor) and value is not None and result.numel() == value.numel() > 0
        if is_shared and result.data_ptr() != value.data_ptr():
            on_host(result).copy_(value.reshape(result.shape))
