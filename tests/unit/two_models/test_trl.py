"""A step's loss, metrics and gradients against TRL's trainers, from the same file of pairs."""

import pytest
import torch

from megaloom import pretrain
from megaloom.tools.export import export_adapter
from megaloom.training.saved_models import open_saved_model
from tests.support.ranks import on_ranks
from tests.unit.huggingface.helpers import saved, tensors_in, tiny_llama
from tests.unit.two_models.helpers import PAIRS, assert_stepped_down, one_step, preference_config, shaken

pytestmark = pytest.mark.slow


def their_step(loss, model, reference, folder):
    trl = pytest.importorskip("trl")
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl.experimental import cpo

    tokenizer = AutoTokenizer.from_pretrained(folder, split_special_tokens=False)
    tokenizer.pad_token = tokenizer.eos_token
    common = {"output_dir": str(folder / "trl"), "use_cpu": True, "bf16": False, "report_to": [], "beta": 0.3}
    common |= {"gradient_checkpointing": False}
    given = {"train_dataset": Dataset.from_list(PAIRS), "processing_class": tokenizer}
    if loss == "simpo":
        options = cpo.CPOConfig(loss_type="simpo", cpo_alpha=0.0, simpo_gamma=0.2, max_length=64, **common)
        trainer = cpo.CPOTrainer(model, args=options, **given)
    else:
        options = trl.DPOConfig(loss_type=["sigmoid" if loss == "dpo" else loss], **common)
        trainer = trl.DPOTrainer(model, reference, args=options, **given)
    total = trainer.compute_loss(trainer.model.train(), trainer.data_collator(list(trainer.train_dataset)))
    total.backward()
    metrics = (trainer._stored_metrics if loss == "simpo" else trainer._metrics)["train"]
    return total.item(), metrics["rewards/margins"][0], metrics["rewards/accuracies"][0]


@pytest.mark.parametrize(("loss", "pack"), [("dpo", True), ("dpo", False), ("ipo", True), ("simpo", True)])
def test_loss_metrics_and_gradients_are_trls(loss, pack, tmp_path):
    model, reference = tiny_llama(), shaken(tiny_llama())
    source, other = saved(model, tmp_path / "model"), saved(reference, tmp_path / "reference")
    section = {"loss": loss, "beta": 0.3} | ({"gamma": 0.2} if loss == "simpo" else {"reference": other})
    row, after = one_step(preference_config(source, tmp_path, section, pack))
    expected = their_step(loss, model, reference, source)
    assert (row["loss"], row["margin"], row["accuracy"]) == pytest.approx(expected, rel=1e-5, abs=1e-5)
    assert 0 < row["accuracy"] < 1
    assert_stepped_down(after, model)


def test_with_lora_the_reference_is_the_model_without_its_adapters(tmp_path):
    import peft

    model = tiny_llama()
    source = saved(model, tmp_path / "model")
    lora = {"rank": 2, "targets": ["*.attention.output", "*.mlp.down"]}
    config = preference_config(source, tmp_path, {"beta": 0.3}, model={"lora": lora}, train={"steps": 2})
    for step in (1, 2):
        [row] = on_ranks(1, pretrain, config.updated(train={"stop_at_step": step}))
        export_adapter(open_saved_model(str(config.run_dir)), tmp_path / f"step{step}")
    adapted = peft.PeftModel.from_pretrained(model, tmp_path / "step1", is_trainable=True)
    # TRL would take loaded adapters for a part of the reference.
    expected = their_step("dpo", adapted, tiny_llama(), source)
    assert (row["loss"], row["margin"], row["accuracy"]) == pytest.approx(expected, rel=1e-5, abs=1e-5)
    assert abs(row["margin"]) > 0.1
    after = tensors_in(tmp_path / "step2")
    for name, parameter in ((n, p) for n, p in adapted.named_parameters() if p.requires_grad):
        torch.testing.assert_close(
            parameter - after[name.replace(".default", "")], parameter.grad, atol=1e-5, rtol=1e-4
        )
