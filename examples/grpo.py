"""GRPO (Shao et al. 2024, arXiv:2402.03300) from a callback and a provider: a tiny model learns to count.

    torchrun --nproc-per-node 2 examples/grpo.py --parallel.tp 2

A prompt is a digit, and an answer is rewarded for each digit that is one more than the last. No answer is ever shown.
"""

import sys

import torch

from megaloom import Callback, Config, pretrain
from megaloom.data import Datasets
from megaloom.models import LlamaProvider

DIGITS, GROUP, LENGTH = 10, 8, 4
STEPS_ON_EACH_BATCH, CLIP = 2, 0.2


def reward(digits: torch.Tensor) -> torch.Tensor:
    return (digits.diff() % DIGITS == 1).float().mean(1)


class Rollouts(Callback):
    """Every rank has all of them, so they are the same under any layout."""

    def __init__(self) -> None:
        self.batch: dict[str, torch.Tensor] = {}

    def before_step(self, run) -> None:
        if (run.step - 1) % STEPS_ON_EACH_BATCH:
            return
        # For an inference engine in the place of run.generate: engine.load_weights(run.huggingface_weights())
        prompts = torch.arange(DIGITS).repeat_interleave(GROUP)[:, None]
        answers = run.generate(prompts, LENGTH, temperature=1.0, stop_at=[], batch_size=len(prompts))
        digits = torch.cat([prompts, torch.tensor(answers)], 1)
        rewards = reward(digits).view(DIGITS, GROUP)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        self.batch = {
            "tokens": digits[:, :-1],
            "labels": digits[:, 1:],
            "old_log_probs": run.log_probs(digits).cpu(),
            "advantages": advantages.view(-1, 1),
            "rewards": rewards.flatten(),
        }

    def on_log(self, run, row) -> None:
        row["reward"] = self.batch["rewards"].mean().item()

    # A run that resumes between two steps on one batch needs it back.
    def state_dict(self) -> dict[str, torch.Tensor]:
        return self.batch

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self.batch = state


ROLLOUTS = Rollouts()


class GRPO(LlamaProvider):
    def build_datasets(self, request) -> Datasets:
        """Samples are read ahead of their step, so they only name a rollout. Each step is an epoch."""
        return Datasets(train=[{"rollout": number} for number in range(DIGITS * GROUP)])

    def data_step(self, iterator, device):
        if "rollout" in (batch := next(iterator)):  # Else it comes from run.generate or run.log_probs.
            batch = {name: values[batch["rollout"]] for name, values in ROLLOUTS.batch.items()}
        return super().data_step(iter([batch]), device)

    def sequence_fields(self) -> list[str]:
        return [*super().sequence_fields(), "old_log_probs"]

    def loss_weights(self) -> dict[str, float]:
        return {"policy": 1.0}

    def loss_counts(self, batch) -> dict[str, int]:
        return {"policy": batch["labels"].numel()}

    def loss(self, hidden, head, microbatch) -> None:
        batch = microbatch.batch
        ratios = (head.log_probs(hidden, batch["labels"]) - batch["old_log_probs"]).exp()
        gains = torch.minimum(
            ratios * batch["advantages"], ratios.clamp(1 - CLIP, 1 + CLIP) * batch["advantages"]
        )
        microbatch.add_loss("policy", -gains.sum())


def configured(flags: list[str]) -> Config:
    defaults = f"""
        --run_dir runs/grpo --model.vocab_size {DIGITS} --model.num_layers 2 --model.hidden_size 32 --model.num_heads 4
        --data.seq_length {LENGTH} --train.steps 40 --train.global_batch_size {DIGITS * GROUP}
        --train.micro_batch_size 20 --train.log_interval 10 --train.spike_threshold null --optimizer.lr 0.01
    """
    return Config.load(None, [*defaults.split(), *flags], GRPO())


if __name__ == "__main__":
    row = pretrain(configured(sys.argv[1:]), callbacks=[ROLLOUTS])
    if torch.distributed.get_rank() == 0:
        print(f"Mean reward: {row['reward']:.2f}. Chance gives 0.10.")
