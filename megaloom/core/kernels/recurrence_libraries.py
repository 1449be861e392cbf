"""flash-linear-attention's kernel for the delta rule and mamba-ssm's for Mamba-2, in the place of the chunked form.

Neither can be traced, so each is an opaque operation that runs again in the backward pass.
"""

import importlib.util
import pkgutil
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megaloom.core.kernels import recurrence
from megaloom.core.kernels.inner_autograd import recording
from megaloom.core.kernels.recurrence import Sequences

_DELTA_RULE = "fla.ops.gated_delta_rule:chunk_gated_delta_rule"
_MAMBA = "mamba_ssm.ops.triton.ssd_combined:mamba_chunk_scan_combined"
_MAMBA_CHUNK = 128
_TOLERANCE = 0.05

_resolve = cache(pkgutil.resolve_name)
_in_use: dict[str, bool] = {_DELTA_RULE: False, _MAMBA: False}


class Kind(NamedTuple):
    has_delta_rule: bool
    key_size: int
    value_size: int


def use_installed(device: torch.device, dtype: torch.dtype, kinds: Iterable[Kind]) -> list[str]:
    """Switch to each library that is installed and gives what the chunked form does. Returns the warnings."""
    warnings, kinds = [], set(kinds)
    for kernel in _in_use:
        package = kernel.partition(".")[0]
        mine = sorted(kind for kind in kinds if kind.has_delta_rule == (kernel == _DELTA_RULE))
        _in_use[kernel] = False
        if not mine or dtype.itemsize != 2 or importlib.util.find_spec(package) is None:
            continue
        try:
            _in_use[kernel] = all(_agrees(device, dtype, kind) for kind in mine)
            reason = "its results differ"
        except Exception as error:  # A broken CUDA build raises almost anything.
            reason = f"it failed with {error!r}"
        if not _in_use[kernel]:
            warnings.append(f"{package} is installed, but {reason}. Recurrent layers run in plain torch.")
    return warnings


def takes(given: Sequences) -> bool:
    is_half = given.value.is_cuda and given.value.element_size() == 2
    return is_half and _in_use[_MAMBA if given.beta is None else _DELTA_RULE]


def scan(given: Sequences, starts: Tensor | None) -> Tensor:
    return _forward(*given, starts)


def _call(given: Sequences, starts: Tensor | None) -> Tensor:
    query, key, value, step = (each.contiguous() for each in given[:4])
    if given.beta is None:
        numbers = None if starts is None else recurrence.documents_of(value, starts).int()
        return _resolve(_MAMBA)(value, step, given.rate, key, query, _MAMBA_CHUNK, seq_idx=numbers)
    # Its older releases have no grouped heads, and documents need a batch of one.
    query, key = (each.repeat_interleave(value.shape[2] // key.shape[2], 2) for each in (query, key))
    tokens = [query, key, value, given.rate * step, given.beta.to(value.dtype).contiguous()]
    if starts is not None:
        tokens, starts = [each.flatten(0, 1)[None] for each in tokens], starts.long()
    return _resolve(_DELTA_RULE)(*tokens, scale=1.0, cu_seqlens=starts)[0].view(value.shape)


@torch.library.custom_op("megaloom::library_scan", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    step: Tensor,
    rate: Tensor,
    beta: Tensor | None,
    starts: Tensor | None,
) -> Tensor:
    with torch.no_grad():
        return _call(Sequences(query, key, value, step, rate, beta), starts).contiguous()


@torch.library.custom_op("megaloom::library_scan_backward", mutates_args=())
def _backward(grad: Tensor, tensors: list[Tensor], starts: Tensor | None) -> list[Tensor]:
    with recording(*tensors) as leaves:
        gradients = torch.autograd.grad(_call(Sequences(*leaves), starts), leaves, grad.contiguous())
    return [gradient.contiguous() for gradient in gradients]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, starts = ctx.saved_tensors
    gradients = _backward(grad, [each for each in tensors if each is not None], starts)
    return *gradients, *[None] * (len(tensors) + 1 - len(gradients))


_forward.register_fake(lambda query, key, value, *_: value.new_empty(value.shape))
_backward.register_fake(lambda grad, tensors, starts: [each.new_empty(each.shape) for each in tensors])
_forward.register_autograd(_gradients, setup_context=_save)


@torch.enable_grad()
def _agrees(device: torch.device, dtype: torch.dtype, kind: Kind) -> bool:
    """Both passes, with grouped heads, over whole rows and over documents that end inside chunks."""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(2, 160, *shape, generator=generator, device="cpu").to(device)

    query, key = (F.normalize(noise(1, kind.key_size), dim=-1).to(dtype) for _ in range(2))
    value, grad = (noise(2, kind.value_size).to(dtype) for _ in range(2))
    leaves = [query, key, value, noise(2).sigmoid(), torch.tensor([-0.02, -0.5]).to(device)]
    leaves += [noise(2).sigmoid()] * kind.has_delta_rule
    given = Sequences(*(leaf.requires_grad_() for leaf in leaves))
    for starts in (None, torch.tensor([0, 7, 150, 160, 320], dtype=torch.int32).to(device)):
        documents = None if starts is None else recurrence.documents_of(value, starts)
        outputs = scan(given, starts), recurrence.scan(given, documents)[0]
        found, expected = ([output, *torch.autograd.grad(output, leaves, grad)] for output in outputs)
        for ours, theirs in zip(expected, found, strict=True):
            if not (theirs.float() - ours).norm() <= _TOLERANCE * ours.float().norm():
                return False
    return True
