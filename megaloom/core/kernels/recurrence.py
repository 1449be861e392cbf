"""Linear recurrences in chunks: Mamba-2 (Dao and Gu 2024, arXiv:2405.21060) and Gated DeltaNet (Yang et al. 2024,
arXiv:2412.06464).

Each head has a state S of [key size, value size]. A token decays it by exp(rate × step), adds key ⊗ u, and reads
query · S. In Mamba-2, u is step × value. Under the delta rule it is beta × (value − key · S). Within a chunk all of
that is a few GEMMs, so only the chunks follow each other.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megaloom.core.kernels.numerics import wide

CHUNK = 64


class Sequences(NamedTuple):
    query: Tensor
    """[batch, length, key heads, key size], like `key`. Neighbouring heads may share a key head."""
    key: Tensor
    value: Tensor
    """[batch, length, heads, value size]"""
    step: Tensor
    """[batch, length, heads], in at least fp32."""
    rate: Tensor
    """[heads], below 0."""
    beta: Tensor | None = None
    """Like `step`. It turns the delta rule on."""


def documents_of(like: Tensor, starts: Tensor) -> Tensor:
    """The number of each token's document, as [batch, length]."""
    places = torch.arange(like.shape[0] * like.shape[1], device=like.device, dtype=starts.dtype)
    return torch.bucketize(places, starts, right=True).view(like.shape[:2])


def convolve(
    inputs: Tensor, taps: Tensor, documents: Tensor | None = None, earlier: Tensor | None = None
) -> Tensor:
    """A causal convolution of each feature by itself, in at least fp32.

    `inputs` are [batch, length, heads, size], and `earlier` has the width − 1 tokens before them. `taps` are
    [heads, size, width], and the last is the token's own.
    """
    length, reach = inputs.shape[1], taps.shape[-1] - 1
    padded = F.pad(inputs, (0, 0, 0, 0, reach, 0)) if earlier is None else torch.cat([earlier, inputs], 1)
    weights = taps.to(wide(taps.dtype)).movedim(-1, 0).contiguous()
    total = inputs * weights[reach]
    for tap in range(reach):
        term = padded[:, tap : tap + length] * weights[tap]
        if documents is not None:
            of_term = F.pad(documents, (reach, 0))[:, tap : tap + length]
            term = term.masked_fill((of_term != documents)[..., None, None], 0)
        total = total + term
    return total


def scan(
    given: Sequences, documents: Tensor | None = None, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The outputs, shaped like the values, and the last state. Each document but the first starts from zero.

    GEMMs take the values' dtype. Decays and the state are in at least fp32.
    """
    (batch, length, heads, _), dtype = given.value.shape, given.value.dtype
    size, key_heads = min(CHUNK, length), given.key.shape[2]

    def chunked(tokens: Tensor) -> Tensor:
        """To [chunks, batch, key heads, group or 1, chunk's tokens, features]."""
        padded = F.pad(tokens, (0, 0, 0, 0, 0, -length % size))
        return padded.unflatten(2, (key_heads, -1)).unflatten(1, (-1, size)).permute(1, 0, 3, 4, 2, 5)

    query, key, value = map(chunked, given[:3])
    decays = _Decays.of(chunked((given.rate * given.step)[..., None]), documents)
    erasers = None
    if given.beta is None:
        written = (value * chunked(given.step[..., None])).to(dtype)
    else:
        # Each token's u depends on those before it in the chunk, which is a triangular system.
        beta = chunked(given.beta[..., None])
        solution = _UnitLowerInverse.apply((key @ key.mT) * decays.between * beta) * beta.mT
        written = solution.to(dtype) @ value
        erasers = ((solution * decays.from_start.mT).to(dtype) @ key).flatten(1, 3)

    if state is None:
        state = decays.to_end.new_zeros(batch * heads, key.shape[-1], value.shape[-1])
    by_head = ((key * decays.to_end).to(dtype), written, decays.from_start[..., -1:, :])
    states, written_by_head, state = _carry(*(each.flatten(1, 3) for each in by_head), erasers, state)
    within = ((query @ key.mT) * decays.between).to(dtype) @ written_by_head.view(written.shape)
    before = (query * decays.from_start).to(dtype) @ states.unflatten(1, written.shape[1:4])
    output = (within + before).permute(1, 0, 4, 2, 3, 5)
    return output.reshape(batch, -1, heads, value.shape[-1])[:, :length], state


class _Decays(NamedTuple):
    """What is left of a state over some tokens of a chunk: nothing, if a document begins among them."""

    between: Tensor
    """[..., to, from], and 0 above the diagonal."""
    from_start: Tensor
    to_end: Tensor

    @classmethod
    def of(cls, logs: Tensor, documents: Tensor | None) -> "_Decays":
        size, summed = logs.shape[-2], logs.cumsum(-2)
        is_cut = torch.ones(size, size, dtype=torch.bool, device=logs.device).triu(1)
        from_start = summed.exp()
        if documents is not None:
            # Padding goes on with the last document.
            padding = documents[:, -1:].expand(-1, -documents.shape[1] % size)
            numbers = torch.cat([documents, padding], 1).unflatten(1, (-1, size)).transpose(0, 1)
            numbers = numbers[:, :, None, None, :, None]
            previous = torch.cat([numbers[:1, ..., :1, :], numbers[:-1, ..., -1:, :]])
            is_cut, from_start = is_cut | (numbers != numbers.mT), from_start * (numbers == previous)
        to_end = (summed[..., -1:, :] - summed).exp() * ~is_cut[..., -1:, :].mT
        return cls((summed - summed.mT).masked_fill(is_cut, -torch.inf).exp(), from_start, to_end)


class _UnitLowerInverse(torch.autograd.Function):
    """(I + the part below the diagonal)⁻¹. Its gradient is two GEMMs, where autograd would solve again."""

    @staticmethod
    def forward(ctx, lower: Tensor) -> Tensor:  # type: ignore[no-untyped-def]
        identity = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device).expand_as(lower)
        inverse = torch.linalg.solve_triangular(lower, identity, upper=False, unitriangular=True)
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx, grad: Tensor) -> Tensor:  # type: ignore[no-untyped-def]
        [inverse] = ctx.saved_tensors
        return -(inverse.mT @ grad @ inverse.mT).tril(-1)


# Opaque, or a compiler would unroll the loops.
@torch.library.custom_op("megaloom::carry_state", mutates_args=())
def _carry(
    keys: Tensor, values: Tensor, decay: Tensor, erasers: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Over [chunks, heads, ...]: the state before each chunk, the u that each writes, and the last state."""
    states = keys.new_empty(len(keys), *state.shape)
    written = values.clone(memory_format=torch.contiguous_format)
    for chunk in range(len(keys)):
        states[chunk] = state
        if erasers is not None:
            written[chunk].baddbmm_(erasers[chunk], states[chunk], alpha=-1)
        state = torch.addcmul(keys[chunk].mT @ written[chunk], state, decay[chunk])
    return states, written, state


@torch.library.custom_op("megaloom::carry_state_backward", mutates_args=())
def _carry_back(
    keys: Tensor, grad_written: Tensor, decay: Tensor, erasers: Tensor | None, grad: Tensor, direct: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the state after each chunk, of the values, and of the first state."""
    after = keys.new_empty(len(keys), *grad.shape)
    grad_values = grad_written.clone(memory_format=torch.contiguous_format)
    for chunk in reversed(range(len(keys))):
        after[chunk] = grad
        grad_values[chunk].baddbmm_(keys[chunk], after[chunk])
        own = direct[chunk]
        if erasers is not None:
            own = torch.baddbmm(own, erasers[chunk].mT, grad_values[chunk], alpha=-1)
        grad = torch.addcmul(own, grad, decay[chunk])
    return after, grad_values, grad.contiguous()


def _shapes(keys: Tensor, values: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    state = arguments[2]
    return (
        keys.new_empty(keys.shape[0], *state.shape),
        values.new_empty(values.shape),
        state.new_empty(state.shape),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(inputs[0], *inputs[2:4], *output[:2])


def _gradients(ctx: Any, grad_states: Tensor, grad_written: Tensor, grad_last: Tensor) -> tuple[Any, ...]:
    keys, decay, erasers, states, written = ctx.saved_tensors
    after, grad_values, grad_first = _carry_back(keys, grad_written, decay, erasers, grad_last, grad_states)
    grad_decay = (after.to(decay.dtype) * states).sum((2, 3), keepdim=True)
    grad_erasers = None if erasers is None else -(grad_values @ states.mT)
    return written @ after.mT, grad_values, grad_decay, grad_erasers, grad_first


_carry.register_fake(_shapes)
_carry_back.register_fake(_shapes)
_carry.register_autograd(_gradients, setup_context=_save)
