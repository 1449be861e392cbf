"""Every private name of torch that we use. Any release may move one, and a test then says which.

Import them from here by their keys. Each is looked up on first use, since some take seconds to load.
"""

import pkgutil
from operator import attrgetter, methodcaller
from typing import Any
from unittest import mock

HOMES = {
    "FakeWork": "torch._C._distributed_c10d:FakeWork",
    "DispatchKey": "torch._C:DispatchKey",
    "functorch_config": "torch._functorch:config",
    "dynamo_config": "torch._dynamo:config",
    "TRITON_MAX_BLOCK": "torch._inductor.runtime.hints:TRITON_MAX_BLOCK",
    "CachingAutotuner": "torch._inductor.runtime.triton_heuristics:CachingAutotuner",
    "inductor_config": "torch._inductor:config",
    "force_stride_order": "torch._inductor.inductor_prims:force_stride_order",
    "lowerings": "torch._inductor.lowering:lowerings",
    "FallbackKernel": "torch._inductor.ir:FallbackKernel",
    "inductor_state": "torch._inductor.virtualized:V",
    "with_effects": "torch._higher_order_ops.effects:with_effects",
    "EffectType": "torch._library.effects:EffectType",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "OpOverload": "torch._ops:OpOverload",
    "tensor_text": "torch._tensor_str:_str",
    "gpu_trace": "torch.cuda._gpu_trace:",
    "CUDASanitizerDispatchMode": "torch.cuda._sanitizer:CUDASanitizerDispatchMode",
    "device_count_nvml": "torch.cuda:_device_count_nvml",
    "should_use_cudnn": "torch.nn.attention.varlen:_should_use_cudnn",
    "fused_devices": "torch.optim.optimizer:_get_fused_kernels_supported_devices",
    "FakeStore": "torch.testing._internal.distributed.fake_pg:FakeStore",
    "create_fake_pg": "torch.testing._internal.distributed.fake_pg:_create_fake_pg",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "disable_current_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "dispatch_modes": "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    "pin_memory": "torch.utils.data._utils.pin_memory:pin_memory",
    "data_worker": "torch.utils.data._utils.worker:",
    "make_wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    "DisableTorchFunctionSubclass": "torch:_C.DisableTorchFunctionSubclass",
    "DispatchKeySet": "torch:_C.DispatchKeySet",
    "AutoDispatchBelowADInplaceOrView": "torch:_C._AutoDispatchBelowADInplaceOrView",
    "DisableTorchDispatch": "torch:_C._DisableTorchDispatch",
    "ForceDispatchKeyGuard": "torch:_C._ForceDispatchKeyGuard",
    "excluded_dispatch_keys": "torch:_C._dispatch_tls_local_exclude_set",
    "included_dispatch_keys": "torch:_C._dispatch_tls_local_include_set",
    "activate_gpu_trace": "torch:_C._activate_gpu_trace",
    "get_sequence_nr": "torch:_C._autograd._get_sequence_nr",
    "unsafe_set_version_counter": "torch:_C._autograd._unsafe_set_version_counter",
    "construct_storage_from_data_pointer": "torch:_C._construct_storage_from_data_pointer",
    "current_autograd_node": "torch:_C._current_autograd_node",
    "current_graph_task_id": "torch:_C._current_graph_task_id",
    "dispatch_has_kernel_for_dispatch_key": "torch:_C._dispatch_has_kernel_for_dispatch_key",
    "pop_torch_dispatch_stack": "torch:_C._pop_torch_dispatch_stack",
    "push_on_torch_dispatch_stack": "torch:_C._push_on_torch_dispatch_stack",
    "set_conj": "torch:_C._set_conj",
    "set_neg": "torch:_C._set_neg",
    "storage_Use_Count": "torch:_C._storage_Use_Count",
    "assert_async": "torch:_assert_async",
    "maybe_mark_dynamic": "torch:_dynamo.maybe_mark_dynamic",
    "foreach_add_": "torch:_foreach_add_",
    "foreach_copy_": "torch:_foreach_copy_",
    "foreach_div_": "torch:_foreach_div_",
    "foreach_norm": "torch:_foreach_norm",
    "log_softmax_backward_data": "torch:_log_softmax_backward_data",
    "scaled_grouped_mm": "torch:_scaled_grouped_mm",
    "aten_scaled_grouped_mm": "torch:ops.aten._scaled_grouped_mm",
    "scaled_mm": "torch:_scaled_mm",
    "softmax_backward_data": "torch:_softmax_backward_data",
    "execution_engine": "torch:autograd.Variable._execution_engine",
    "enable_record_function": "torch:autograd._enable_record_function",
    "profiler_enabled": "torch:autograd._profiler_enabled",
    "is_amx_tile_supported": "torch:cpu._is_amx_tile_supported",
    "is_avx512_bf16_supported": "torch:cpu._is_avx512_bf16_supported",
    "is_avx512_supported": "torch:cpu._is_avx512_supported",
    "scoped_library": "torch:library._scoped_library",
    "flash_attention_backward": "torch:ops.aten._flash_attention_backward",
    "flash_attention_forward": "torch:ops.aten._flash_attention_forward",
    "foreach_zero_": "torch:ops.aten._foreach_zero_",
    "fused_rms_norm": "torch:ops.aten._fused_rms_norm",
    "fused_rms_norm_backward": "torch:ops.aten._fused_rms_norm_backward",
    "aten_log_softmax": "torch:ops.aten._log_softmax",
    "aten_log_softmax_backward_data": "torch:ops.aten._log_softmax_backward_data",
    "scaled_dot_product_attention_math": "torch:ops.aten._scaled_dot_product_attention_math",
    "sdpa_efficient": "torch:ops.aten._scaled_dot_product_efficient_attention",
    "sdpa_efficient_backward": "torch:ops.aten._scaled_dot_product_efficient_attention_backward",
    "sdpa_flash": "torch:ops.aten._scaled_dot_product_flash_attention",
    "sdpa_flash_backward": "torch:ops.aten._scaled_dot_product_flash_attention_backward",
    "aten_scaled_mm": "torch:ops.aten._scaled_mm",
    "aten_softmax": "torch:ops.aten._softmax",
    "aten_softmax_backward_data": "torch:ops.aten._softmax_backward_data",
    "to_copy": "torch:ops.aten._to_copy",
    "linear_pointwise": "torch:ops.mkldnn._linear_pointwise",
}

# Private members of torch's objects.
version_of: Any = attrgetter("_version")  # A tensor's count of writes in place
base_of: Any = attrgetter("_base")  # What a view is of
address_of: Any = attrgetter("_cdata")  # Of a storage or a generator
sequence_nr_of: Any = methodcaller("_sequence_nr")  # Of an autograd node
name_of: Any = attrgetter("_opname")  # Of an operator, like the next two
schema_of: Any = attrgetter("_schema")
kernel_of: Any = attrgetter("_op_dk")


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(name)
    try:
        return globals().setdefault(name, pkgutil.resolve_name(HOMES[name]))
    except (ImportError, AttributeError) as error:
        raise ImportError(f"This release of torch has no {path_of(name)}, which megaloom needs.") from error


def forget_being_a_worker() -> None:
    """In a DataLoader's worker, `get_worker_info()` gives None from now on."""
    __getattr__("data_worker")._worker_info = None


def path_of(name: str) -> str:
    return HOMES[name].replace(":", ".").rstrip(".")


def replace(name: str, value: object) -> None:
    """Put `value` in its place inside torch, for good."""
    mock.patch(path_of(name), value).start()
