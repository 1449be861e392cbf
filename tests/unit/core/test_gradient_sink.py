import pytest
import torch

from megaloom.core.gradient_sink import Backlog, GradientSink


class Sink(GradientSink):
    backlog = None

    def __init__(self, backlog):
        self.backlog, self.total = backlog, torch.zeros(2)

    def add(self, accumulate):
        self.backlog.add(lambda: accumulate(self.total))

    def is_freed_early(self, tensor):
        return False

    def open_in_forward(self):
        return self.total


def add_product(sink, value, later):
    """As a compiled graph calls it, which then overwrites the operand."""
    memory = torch.full((4,), value)
    sink.add_product(lambda total, operand: total.add_(*operand), [memory[2:]], reused=[memory], later=later)
    memory.fill_(torch.nan)
    return sink.total[0].item()


@pytest.mark.parametrize(("is_split", "totals"), [(False, [0, 1, 7, 7]), (True, [0, 0, 0, 0])])
def test_a_product_that_is_put_off_keeps_its_operands(is_split, totals):
    sink = Sink(Backlog(is_split))
    calls = [(1.0, True), (2.0, True), (4.0, False), (8.0, True)]
    assert [add_product(sink, *call) for call in calls] == totals
    sink.backlog.finish()
    assert sink.total.tolist() == [15, 15]
