"""Every parallel axis on CUDA, over NCCL where there is a GPU. One is enough, since the ranks share it."""

import os
import time

import pytest
import torch

from megaloom import Callback, Config, pretrain
from megaloom.core.errors import RankFailed
from megaloom.training.config.config_file import merge
from megaloom.training.monitor import watchdog
from tests.cuda.steps import FAMILIES, GRADIENT_TOLERANCE, LEAN, PACKED, assert_near_fp64, small
from tests.support.commands import write_config
from tests.support.ranks import on_ranks
from tests.support.runs import assert_same_tensors, train

pytestmark = pytest.mark.cuda

SPARSE = {"model": FAMILIES["mixtral"]}
MANY_MICROBATCHES = {"micro_batch_size": 1, "global_batch_size": 10}
LAYOUTS = {
    "zero1": (2, {}, {}),
    "ddp": (2, {"data_parallel": "ddp"}, {}),
    "fast-ddp": (2, {"data_parallel": "fast_ddp"}, {}),
    "zero3": (2, {"data_parallel": "zero3"}, {}),
    "tp": (2, {"tp": 2}, {}),
    "tp-sp": (2, {"tp": 2, "sequence_parallel": True}, {}),
    "1f1b": (2, {"pp": 2}, {}),
    "interleaved": (2, {"pp": 2, "vpp": 2}, {}),
    "zero-bubble": (2, {"pp": 2, "schedule": "zero_bubble"}, {}),
    "ring": (2, {"cp": 2}, PACKED),
    "all-to-all": (2, {"cp": 2, "context_parallel": "all_to_all"}, PACKED),
    "ring-sinks": (2, {"cp": 2}, {"model": FAMILIES["gpt_oss"], **PACKED}),
    "cp-recurrent": (2, {"cp": 2}, {"model": FAMILIES["qwen3_5"], **PACKED}),
    "experts": (2, {"ep": 2}, SPARSE),
    "expert-tp": (2, {"expert_tp": 2}, SPARSE),
    "overlap-tp": (2, {"tp": 2, "sequence_parallel": True, "overlap_tp": True}, {}),
    "overlap-ep": (2, {"ep": 2, "overlap_ep": True}, {**SPARSE, "train": {"micro_batch_size": 1}}),
    "dualpipe": (4, {"pp": 2, "ep": 2, "schedule": "dualpipe_v"}, {**SPARSE, "train": MANY_MICROBATCHES}),
    "lean-zero3": (2, {"data_parallel": "zero3", "keep_gathered": True}, LEAN),
    "tp-pp-dp": (8, {"tp": 2, "pp": 2, "sequence_parallel": True}, {}),
}


@pytest.mark.parametrize(("ranks", "parallel", "sections"), LAYOUTS.values(), ids=LAYOUTS)
def test_layout(ranks, parallel, sections):
    # The second step meets weights that are still arriving. `train` checks that all copies have the same bits.
    two_steps = merge(sections, {"train": {"steps": 2}})
    steps = train(small("bf16", parallel=parallel, **two_steps), ranks)
    expected = train(small("fp64", **two_steps), 1)
    assert_same_tensors(steps[0].gradients, expected[0].gradients, GRADIENT_TOLERANCE["bf16"])
    assert steps[1].losses == pytest.approx(expected[1].losses, rel=0.005)


@pytest.mark.parametrize("precision", ["fp8"])
def test_fp8_under_tp_is_unchanged_by_recompute_and_a_split_backward(precision):
    tp = {"tp": 2, "sequence_parallel": True}
    pipelined = {"parallel": {**tp, "pp": 2, "schedule": "zero_bubble"}, "train": {"recompute": "full"}}
    steps = train(small(precision, **pipelined), 4)
    assert_same_tensors(steps[0].gradients, train(small(precision, parallel=tp), 2)[0].gradients, 0.01)
    assert_near_fp64(steps, precision)


class Stuck(Callback):
    def before_step(self, run):
        if (run.step, run.rank) == (3, 1):
            time.sleep(10**6)


def hang_with_a_starved_watchdog(config):
    watchdog._Watchdog._watch = lambda self: None
    raised_to = watchdog.timeouts.raised_to
    # Starting up on a busy machine needs the usual timeout.
    watchdog.timeouts.raised_to = lambda longest, steady: raised_to(longest, steady / 200)
    pretrain(config, callbacks=[Stuck()])


def test_nccl_ends_a_hang_in_a_steady_step_that_the_watchdog_cannot(tmp_path):
    path = write_config(tmp_path, train={"device": "cuda", "compile": False})
    # NCCL aborts the process. The gloo that stands in for it raises.
    with pytest.raises(RankFailed, match=r"SIGABRT|Timed out waiting 4500ms"):
        on_ranks(2, hang_with_a_starved_watchdog, Config.load(path), timeout=200)


def place_on_one_gpu(config):
    torch.cuda.device_count = lambda: 1
    pretrain(config)
    return torch.cuda.current_device(), os.environ.get("NCCL_HOSTID")


def test_ranks_that_share_a_gpu_pose_as_machines_of_their_own(tmp_path):
    config = Config.load(write_config(tmp_path, train={"device": "cuda", "compile": False, "steps": 1}))
    devices, hosts = zip(*on_ranks(2, place_on_one_gpu, config), strict=True)
    assert devices == (0, 0) and None not in hosts and len(set(hosts)) == 2
