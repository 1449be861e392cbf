"""The grouped GEMM in 16 bits on a CPU, where runs are lengthened so that few kernels are generated."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megaloom.core.kernels import grouped

COUNTS = torch.tensor([0, *range(1, 33), 0, 16])


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.multiplied = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket is torch.ops.aten.mm and args[0].numel():
            self.multiplied.add(args[0].shape)
        return function(*args, **kwargs or {})


def small_integers(*shape):
    """Their products are exact in bf16."""
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(shape[-1])).bfloat16()


def test_runs_of_any_length_share_a_few_shapes_and_no_values():
    ends, sizes = COUNTS.cumsum(0).int(), COUNTS.tolist()
    rows, grad, matrices = (small_integers(*shape) for shape in [(544, 8), (544, 24), (len(sizes), 8, 24)])
    totals = torch.ones(len(sizes), 24, 8)
    with Shapes() as shapes:
        output = grouped.matmul(rows, matrices, ends)
        grouped.accumulate_weight_gradient(totals, grad, rows, ends)
    assert shapes.multiplied == {(16, 8), (32, 8), (24, 16), (24, 32)}
    runs = list(zip(rows.float().split(sizes), grad.float().split(sizes), matrices.float(), strict=True))
    assert output.float().equal(torch.cat([inputs @ matrix for inputs, _, matrix in runs]))
    assert totals.equal(torch.stack([1 + grads.T @ inputs for inputs, grads, _ in runs]))
