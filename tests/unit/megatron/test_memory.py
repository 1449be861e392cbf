"""A rank needs little more memory to take a run over than its share of the state takes."""

import math
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megaloom.core import comm, settings
from megaloom.core.checkpoint.boxes import regions
from megaloom.core.sharding import spec_of
from megaloom.core.torch_private import FakeStore, create_fake_pg
from megaloom.models.building import parameter_shapes
from megaloom.training.job import joined
from megaloom.training.run.folder import RunFolder
from megaloom.training.run.resume import load_start
from megaloom.training.step import Trainer
from tests.support.ranks import on_ranks
from tests.unit.megatron.helpers import config_of, words
from tests.unit.megatron.unbroken import ENGINE, FLAT
from tests.unit.megatron.writer import Writer

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

# A quarter of it is one tensor, the embedding.
BILLION = """--num-layers 13 --hidden-size 2048 --ffn-hidden-size 8192 --num-attention-heads 32 --vocab-size 128256
    --group-query-attention --num-query-groups 8 --swiglu --normalization RMSNorm --position-embedding-type rope
    --disable-bias-linear --global-batch-size 16"""
VALUES = {"param": 0.5, "exp_avg": 0.25, "exp_avg_sq": 0.125}
RANKS = 8


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    folder, shapes = tmp_path_factory.mktemp("billion"), parameter_shapes(config_of(BILLION).model)
    if shutil.disk_usage(folder).free < 20e9:
        pytest.skip("needs 15 GB of disk")
    flags = " ".join(words(f"{BILLION} {ENGINE} {FLAT} --bf16 --tensor-model-parallel-size 4"))
    try:
        Writer(flags, shapes, lambda key, name: torch.tensor(VALUES[key]).expand(shapes[name]), 3).write(
            folder
        )
        yield folder
    finally:
        shutil.rmtree(folder)


def status(key):
    return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_of_one_rank(config, rank):
    """The others are stand-ins, so that the test fits a small machine. It counts from before the model is built."""
    dist.Backend.register_backend("alone", create_fake_pg, True, devices=["cpu"])
    dist.init_process_group("alone", store=FakeStore(), rank=rank, world_size=RANKS)
    with (
        mock.patch.object(comm, "all_gather_objects", lambda own, group: [own] * group.size),
        mock.patch("megaloom.training.run.resume.on_first_rank", lambda action, group: action()),
        settings.override(checked_comm=False, check_shards=False),
        joined(config) as (config, state),
    ):
        before = status("VmRSS")
        load_start(trainer := Trainer(config, state), RunFolder(config.run_dir))
        peak = status("VmHWM") - before
        for parameter, shard in trainer.optimizer.shards.items():
            found = {"param": shard.master} | trainer.optimizer.state_of(shard.master)
            for region in regions(spec_of(parameter), shard.span):  # A table's padding stays zero.
                assert all((region.view(found[key]) == value).all() for key, value in VALUES.items())
    return peak


@pytest.mark.parametrize(
    "layout",
    [
        "--use-torch-fsdp2",
        f"--tensor-model-parallel-size {RANKS}",
        "--use-torch-fsdp2 --tensor-model-parallel-size 2",
    ],
)
def test_a_billion_parameters_load_in_under_one_and_a_half_shares(layout, theirs, tmp_path):
    config = config_of(f"{BILLION} {layout} --load {theirs} --run_dir {tmp_path}", world_size=RANKS)
    parameters = sum(map(math.prod, parameter_shapes(config.model).values()))
    share = parameters * len(VALUES) * torch.float32.itemsize / RANKS
    [peak] = on_ranks(1, peak_of_one_rank, config, RANKS - 1)
    print(f"{parameters:,} parameters: a peak of {peak / 1e9:.2f} GB is {peak / share:.2f} shares")
    assert parameters > 1e9 and peak < 1.5 * share
