"""Values for the operators that only CUDA has. A rule states our belief about a kernel, and does not test it.

Each takes the real operator's results, then its arguments by name. It returns the leading results, or fills them.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from megaloom.core import torch_private
from megaloom.core.kernels import fp8
from megaloom.tools.cuda_stand_in.driver import BeyondStandIn

aten = torch.ops.aten
Rule = Callable[..., Any]
Results = Sequence[Tensor]

RULES: dict[object, Rule] = {}


def _rule(*operators: object) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return register


@dataclass(frozen=True)
class _Attention:
    """On [..., heads, length, size], in fp64. As in flash attention, the last query lines up with the last key."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float | None
    dropout: float
    seed: int
    causal: bool
    bias: Tensor | None = None
    window: tuple[int | None, int | None] = (None, None)

    @classmethod
    def of(cls, given: dict[str, Any], seed: Tensor) -> "_Attention":
        operands = (given[name] for name in ("query", "key", "value", "scale", "dropout_p"))
        window = given.get("window_size_left"), given.get("window_size_right")
        number = int(seed.view(torch.int64).flatten()[0])
        return cls(*operands, number, given["is_causal"], given.get("attn_bias"), window)  # type: ignore[call-arg]

    def forward(self) -> tuple[Tensor, Tensor]:
        scores = self._scores()
        total = scores.logsumexp(-1)
        weights = (scores - total[..., None]).exp().masked_fill(scores == -torch.inf, 0) * self._kept(scores)
        return weights @ self._for_each_query(self.value), total.masked_fill(total == -torch.inf, torch.inf)

    def backward(self, grad: Tensor, output: Tensor, total: Tensor) -> tuple[Tensor, ...]:
        """Like the kernels, it trusts the output and the log-sum-exps that it is given."""
        grad, scores = grad.double(), self._scores()
        weights, kept = (scores - total[..., None]).exp(), self._kept(scores)
        by_weight = grad @ self._for_each_query(self.value).mT * kept
        by_score = weights * (by_weight - (grad * output).sum(-1, keepdim=True))
        by_key, by_value = (
            each.unflatten(-3, (self.key.shape[-3], -1)).sum(-3)
            for each in (self._factor * by_score.mT @ self.query.double(), (weights * kept).mT @ grad)
        )
        return self._factor * by_score @ self._for_each_query(self.key), by_key, by_value, by_score

    def documents(self, given: dict[str, Any]) -> Iterator[tuple["_Attention", slice, slice]]:
        """Of packed [tokens, heads, size], each with its queries' and its keys' rows."""
        starts, key_starts = given["cum_seq_q"], given["cum_seq_k"]
        if starts is None or given.get("seqused_k") is not None or given.get("alibi_slopes") is not None:
            raise BeyondStandIn("this form of flash attention")
        if starts.diff().max() > given["max_q"] or key_starts.diff().max() > given["max_k"]:
            raise RuntimeError("A document is longer than flash attention was told, so it would be cut.")
        spans = (itertools.starmap(slice, itertools.pairwise(each.tolist())) for each in (starts, key_starts))
        for rows, keys in zip(*spans, strict=True):
            query, key, value = map(_swapped, (self.query[rows], self.key[keys], self.value[keys]))
            yield replace(self, query=query, key=key, value=value, seed=self.seed + rows.start), rows, keys

    @property
    def _factor(self) -> float:
        return self.query.shape[-1] ** -0.5 if self.scale is None else self.scale

    def _scores(self) -> Tensor:
        scores = self.query.double() @ self._for_each_query(self.key).mT * self._factor
        rows, columns = scores.shape[-2:]
        behind = torch.arange(rows)[:, None] + columns - rows - torch.arange(columns)
        for distance, reach in ((behind, self.window[0]), (-behind, 0 if self.causal else self.window[1])):
            if reach is not None and reach >= 0:
                scores = scores.masked_fill(distance > reach, -torch.inf)
        return scores if self.bias is None else scores + self.bias

    def _for_each_query(self, heads: Tensor) -> Tensor:
        return heads.double().repeat_interleave(self.query.shape[-3] // heads.shape[-3], -3)

    def _kept(self, scores: Tensor) -> Tensor | float:
        if not self.dropout:
            return 1.0
        draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(self.seed))
        return (draws >= self.dropout) / (1 - self.dropout)


def _swapped(heads: Tensor) -> Tensor:
    return heads.transpose(0, 1)


def _new_seed(holder: Tensor) -> Tensor:
    return holder.view(torch.int64).fill_(int(torch.randint(2**31, ())))


@_rule(torch_private.sdpa_flash.default)
def _(results: Results, **given: Any) -> Results:
    return _Attention.of(given, _new_seed(results[6])).forward()


@_rule(torch_private.sdpa_flash_backward.default)
def _(results: Results, grad_out: Tensor, out: Tensor, logsumexp: Tensor, **given: Any) -> Results:
    return _Attention.of(given, given["philox_seed"]).backward(grad_out, out, logsumexp)[:3]


@_rule(torch_private.sdpa_efficient.default)
def _(results: Results, compute_log_sumexp: bool, **given: Any) -> Tensor:
    output, total = _Attention.of(given, _new_seed(results[2])).forward()
    if compute_log_sumexp:
        results[1][..., : total.shape[-1]] = total  # The kernel pads these rows.
    return output


@_rule(torch_private.sdpa_efficient_backward.default)
def _(results: Results, grad_out_: Tensor, out: Tensor, logsumexp: Tensor, **given: Any) -> Results:
    return _Attention.of(given, given["philox_seed"]).backward(grad_out_, out, logsumexp[..., : out.shape[2]])


@_rule(torch_private.flash_attention_forward.default)
def _(results: Results, **given: Any) -> Results:
    for document, rows, _keys in _Attention.of(given, _new_seed(results[2])).documents(given):
        _swapped(results[0])[:, rows], results[1][:, rows] = document.forward()
    return ()


@_rule(torch_private.flash_attention_backward.default)
def _(results: Results, grad_out: Tensor, out: Tensor, logsumexp: Tensor, **given: Any) -> Results:
    for document, rows, keys in _Attention.of(given, given["rng_state"]).documents(given):
        gradients = document.backward(_swapped(grad_out[rows]), _swapped(out[rows]), logsumexp[:, rows])
        results[0][rows], results[1][keys], results[2][keys] = map(_swapped, gradients[:3])
    return ()


@_rule(torch_private.fused_rms_norm.default)
def _(
    results: Results, input: Tensor, normalized_shape: list[int], weight: Tensor | None, eps: float | None
) -> Results:
    rows, eps = input.double(), torch.finfo(torch.float32).eps if eps is None else eps
    inverse = (rows.square().mean(_last(normalized_shape), keepdim=True) + eps).rsqrt()
    return rows * inverse * (1 if weight is None else weight), inverse


@_rule(torch_private.fused_rms_norm_backward.default)
def _(
    results: Results, grad_out: Tensor, input: Tensor, rstd: Tensor, weight: Tensor | None, **given: Any
) -> Results:
    shape = given["normalized_shape"]
    unit, scaled = input.double() * rstd, grad_out.double() * (1 if weight is None else weight)
    by_input = (scaled - unit * (scaled * unit).mean(_last(shape), keepdim=True)) * rstd
    return by_input, (grad_out * unit).reshape(-1, *shape).sum(0)


def _last(shape: list[int]) -> list[int]:
    return list(range(-len(shape), 0))


def _in_fp64(operator: Any) -> Rule:
    """CUDA keeps a norm's statistics in fp32, where the CPU would round them."""
    return lambda results, **given: operator(
        *(value.double() if isinstance(value, Tensor) else value for value in given.values())
    )


RULES |= {each.default: _in_fp64(each) for each in (aten.native_layer_norm, aten.native_layer_norm_backward)}


@_rule(torch_private.aten_softmax.default)
def _(results: Tensor, self: Tensor, dim: int, **_: Any) -> Tensor:
    return self.double().softmax(dim)


@_rule(torch_private.aten_log_softmax.default)
def _(results: Tensor, self: Tensor, dim: int, **_: Any) -> Tensor:
    return self.double().log_softmax(dim)


@_rule(torch_private.aten_softmax_backward_data.default)
def _(results: Tensor, grad_output: Tensor, output: Tensor, dim: int, **_: Any) -> Tensor:
    return torch_private.softmax_backward_data(grad_output.double(), output.double(), dim, torch.float64)


@_rule(torch_private.aten_log_softmax_backward_data.default)
def _(results: Tensor, grad_output: Tensor, output: Tensor, dim: int, **_: Any) -> Tensor:
    return torch_private.log_softmax_backward_data(grad_output.double(), output.double(), dim, torch.float64)


@_rule(aten.mm.dtype, aten.mm.dtype_out, aten.bmm.dtype, aten.bmm.dtype_out)
def _(results: Tensor, self: Tensor, mat2: Tensor, **_: Any) -> Tensor:
    return self.float() @ mat2.float()


@_rule(aten.addmm.dtype, aten.addmm.dtype_out)
def _(
    results: Tensor, self: Tensor, mat1: Tensor, mat2: Tensor, beta: float, alpha: float, **_: Any
) -> Tensor:
    return torch.addmm(self.float(), mat1.float(), mat2.float(), beta=beta, alpha=alpha)


@_rule(torch_private.aten_scaled_mm.default, torch_private.aten_scaled_mm.out)
def _(results: Tensor, self: Tensor, mat2: Tensor, scale_a: Tensor, scale_b: Tensor, **given: Any) -> Tensor:
    bias = 0 if given["bias"] is None else given["bias"]
    if (scale_a.ndim == 2 and scale_b.shape != (1, mat2.shape[1])) or scale_a.numel() > len(self):
        return fp8.by_blocks(self, mat2, scale_a, scale_b) + bias
    return (self.float() * scale_a) @ (mat2.float() * scale_b) + bias


@_rule(torch_private.aten_scaled_grouped_mm.default)
def _(
    results: Tensor, self: Tensor, mat2: Tensor, scale_a: Tensor, scale_b: Tensor, offs: Tensor, **_: Any
) -> Tensor:
    runs = [slice(start, stop) for start, stop in itertools.pairwise([0, *offs.tolist()])]
    left, right = self.float(), mat2.float()
    if mat2.ndim == 3:
        return torch.cat(
            [left[run] @ right[i] * scale_a[run, None] * scale_b[i] for i, run in enumerate(runs)]
        )
    assert not any(run.start % fp8.ALIGNMENT for run in runs), "The kernel needs each run to be aligned."
    scales = scale_a.view(len(runs), -1, 1) * scale_b.view(len(runs), 1, -1)
    return torch.stack([left[:, run] @ right[run] for run in runs]) * scales


@_rule(aten.log_sigmoid_backward.default)
def _(results: Tensor, grad_output: Tensor, self: Tensor, **_: Any) -> Tensor:
    """The CPU's kernel reads a buffer that CUDA's forward pass leaves empty."""
    return grad_output.double() * (-self.double()).sigmoid()
