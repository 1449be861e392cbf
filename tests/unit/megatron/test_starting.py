"""Every flag, key and command that takes saved weights takes Megatron's as they are."""

import json
import shutil

import pytest
import torch

from megaloom import Config
from megaloom.cli import main
from megaloom.core.checkpoint import Checkpoint, open_checkpoint
from megaloom.core.checkpoint.foreign import TRACKER
from megaloom.core.errors import UserError
from megaloom.core.kernels.kv_cache import KVCache
from megaloom.training.saved_models import open_saved_model
from tests.support.commands import in_turn, write_config
from tests.support.predictor import Predictor
from tests.support.ranks import on_ranks
from tests.unit.megatron.unbroken import ENGINE, FLAT, LEGACY, PP, TP, contents, curve


@pytest.fixture(scope="module")
def run(unbroken):
    return unbroken("llama")


@pytest.fixture(scope="module")
def theirs(run, tmp_path_factory):
    """Megatron's --save folder, which no test may change."""
    folder = run.write(tmp_path_factory.mktemp("starting") / "theirs", f"{ENGINE} {FLAT} {TP}").parent
    before = contents(folder)
    yield folder
    assert contents(folder) == before


def config_file(folder, run, model, **sections):
    data = {"paths": [str(run.corpus)], "split": "90,10,0"}
    path = write_config(folder, data=data, **sections)
    values = Config.load(path).model_dump(mode="json", exclude_unset=True) | {"model": model}
    path.write_text(json.dumps(values))
    return path


def test_a_second_job_of_the_same_script_resumes_beside_the_unchanged_folder(run, tmp_path):
    before = contents(theirs := run.write(tmp_path / "theirs", f"{ENGINE} {FLAT} {TP}").parent)
    flags = f"--load {theirs} --save {theirs} --save-interval 9 --exit-interval 4"
    assert list(run.train(flags)) == [4]
    run.assert_goes_on(run.train(flags))
    assert open_checkpoint(f"{theirs}-megaloom").step == 6
    assert run.config(flags).checkpoint.resume_from is None and contents(theirs) == before

    # The folder that the team's other scripts name no longer has the newest weights.
    for start in (f"--load {theirs}", f"--pretrained-checkpoint {theirs}", f"--model.init_from {theirs}"):
        with pytest.raises(UserError, match=r"went on in .*theirs-megaloom, to step 6"):
            run.config(start)
    going_on = run.config(flags)
    shutil.rmtree(theirs)
    assert run.config(flags) == going_on


def test_it_is_an_error_if_megatron_has_overtaken_the_run_beside_it(run, tmp_path):
    run.write(theirs := tmp_path / "theirs")
    run.train(flags := f"--load {theirs} --save {theirs} --save-interval 9 --exit-interval 4")
    (theirs / TRACKER).write_text("5")
    with pytest.raises(UserError, match="from step 3 to 4, but Megatron has reached 5"):
        run.config(flags)


def test_one_iterations_folder_is_loaded_and_nothing_is_saved_among_megatrons(run, theirs):
    iteration = theirs / "iter_0000003"
    run.assert_goes_on(run.train(f"--load {iteration} --save {iteration} --save-interval 9"))


def test_the_tracker_or_ckpt_step_chooses_the_iteration(run, theirs, tmp_path):
    shutil.copytree(theirs, tmp_path, dirs_exist_ok=True)
    shutil.copytree(theirs / "iter_0000003", tmp_path / "iter_0000005")
    for flag, name in (("", "iter_0000003"), ("--ckpt-step 5", "iter_0000005")):
        assert run.config(f"--load {tmp_path} {flag}").checkpoint.resume_from == tmp_path / name
    with pytest.raises(UserError, match=r"--ckpt-step names .*iter_0000004, which holds no checkpoint"):
        run.config(f"--load {tmp_path} --ckpt-step 4")


def test_a_tilde_that_the_shell_left_is_the_home(run, theirs, monkeypatch):
    monkeypatch.setenv("HOME", str(theirs.parents[1]))
    path = f"~/{theirs.parent.name}/theirs"
    config = run.config(f"--load={path}/iter_0000003 --save={path} --save-interval 9")
    assert (config.checkpoint.resume_from.parent, str(config.run_dir)) == (theirs, f"{theirs}-megaloom")


def test_weights_alone_start_a_run_like_our_own_weights(run, theirs, tmp_path):
    run.write(released := tmp_path / "released", f"{LEGACY} {PP}").rename(released / "release")
    (released / TRACKER).write_text("release\n")
    starts = [
        f"--pretrained-checkpoint {run.saved.path}",
        f"--pretrained-checkpoint {theirs}",
        f"--load {theirs} --finetune",
        f"--load {released}",
        f"--model.init_from {theirs}",
    ]
    configs = [
        run.config(f"{flags} --train-iters 2 --run_dir {tmp_path}/{n}") for n, flags in enumerate(starts)
    ]
    on_ranks(1, in_turn, *configs)
    expected, *found = (curve(config.run_dir) for config in configs)
    assert list(expected) == [1, 2] and found == [expected] * len(found)


def test_no_load_optim_needs_no_optimizer_state(run, tmp_path):
    iteration = run.write(tmp_path / "theirs", f"{LEGACY} {FLAT}")
    (iteration / "mp_rank_00/distrib_optim.pt").unlink()
    rows = run.train(f"--load {iteration} --no-load-optim --run_dir {tmp_path}/ours")
    assert rows[4][:2] == pytest.approx(run.rows[4][:2]) and rows[5][0] != run.rows[5][0]


def test_resume_from_in_a_config_goes_on_and_so_does_its_second_job(run, theirs, tmp_path):
    config = run.config(f"--save {tmp_path} --save-interval 3")
    config = config.updated(checkpoint={"resume_from": theirs, "resume": True})
    on_ranks(1, in_turn, config.updated(train={"stop_at_step": 4}), config)
    run.assert_goes_on(curve(tmp_path))
    run.assert_same_state(Checkpoint(tmp_path / "checkpoints" / run.saved.path.name))
    assert not any(tmp_path.glob("checkpoints/rolled_back*"))


def test_init_from_alone_gives_the_model(run, theirs, tmp_path):
    path = config_file(tmp_path, run, {"init_from": str(theirs)}, optimizer={"lr": 0.0})
    on_ranks(1, in_turn, Config.load(path))
    weights = open_checkpoint(tmp_path / "run").weights
    assert all(torch.equal(weights.read(name), run.saved.weights.read(name)) for name in weights.shapes)


def test_a_run_dir_is_never_megatrons(run, tmp_path):
    run.write(tmp_path)
    with pytest.raises(UserError, match="run_dir must be another folder"):
        run.train(f"--run_dir {tmp_path}")


def test_eval_gives_the_loss_of_our_own_checkpoint(run, theirs, tmp_path, capfd):
    ours = config_file(tmp_path, run, {"init_from": str(run.saved.path)})
    losses = []
    for flags in (
        "",
        f"--weights {theirs}",
        f"--run_dir {theirs}",
        f"--model.init_from {theirs}/iter_0000003",
    ):
        assert main(["eval", str(ours), "--json", *flags.split()]) == 0
        losses.append(json.loads(capfd.readouterr().out)["valid_loss"])
    assert losses == [losses[0]] * 4


def test_generate_gives_the_text_of_our_own_checkpoint(run, theirs, capsys):
    def generate(folder, *flags):
        return main(
            ["generate", str(folder), "--prompt", "12", "--max-new-tokens", "8", *flags]
        ), capsys.readouterr()

    ours = generate(run.saved.path, "--tokenizer", "bytes")
    assert ours[0] == 0 and generate(theirs, "--tokenizer", "bytes") == ours
    assert "has no tokenizer. Name the one" in generate(theirs)[1].err


def test_export_writes_the_files_of_our_own_checkpoint(run, theirs, tmp_path):
    for source, name in ((run.saved.path, "ours"), (theirs, "theirs")):
        assert main(["export", str(source), str(tmp_path / name)]) == 0
    ours, found = (
        {p.name: data for p, data in contents(tmp_path / name).items()} for name in ("ours", "theirs")
    )
    assert found == ours


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gpt", "llama", "latent"])
def test_transformers_gets_our_logits_from_an_export(model, unbroken, tmp_path):
    transformers = pytest.importorskip("transformers")
    (run := unbroken(model)).write(tmp_path / "theirs", f"{ENGINE} {LEGACY} {TP}")
    assert main(["export", f"{tmp_path}/theirs", f"{tmp_path}/export"]) == 0
    tokens, ours = list(range(16)), open_saved_model(str(run.saved.path))
    expected = Predictor(ours, torch.device("cpu"), torch.float32).next_logits(tokens, KVCache())
    exported = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "export", experts_implementation="eager"
    )
    torch.testing.assert_close(exported(torch.tensor([tokens])).logits[0, -1], expected.float())
