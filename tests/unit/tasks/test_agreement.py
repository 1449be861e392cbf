"""`megaloom eval --tasks` beside the harness's own transformers back end."""

import json
from string import ascii_letters

import pytest
import tokenizers
import yaml

from megaloom.data.tokenizers.tokenizer import train_bpe
from tests.unit.huggingface.helpers import hub_folder, megaloom, tiny_gpt2, tiny_llama
from tests.unit.tasks import helpers
from tests.unit.tasks.helpers import STORY, needs_harness, take_answers

pytestmark = [pytest.mark.slow, needs_harness]

PAIRS = [
    ("The river", " rose"),
    ("The river ", "rose in the night"),
    ("The river\n\n", "rose"),
    ("The ri", "ver rose"),
    ("", "The river rose"),
    ("", "<s>The river"),
    ("<s>The river", " rose"),
    (STORY * 4, "Nobody came."),
]
PROMPTS = ["The river", "Nobody came. ", "<s>The mill", STORY * 4, "é"]


def save_model(folder, build, adds_begin, **shape):
    from transformers import PreTrainedTokenizerFast

    backend = train_bpe([STORY] * 4, 290)._backend
    backend.add_special_tokens(["<s>"])
    begin, end = backend.token_to_id("<s>"), backend.token_to_id("<|endoftext|>")
    if adds_begin:
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", begin)])
    names = {"eos_token": "<|endoftext|>", "chat_template": helpers.TEMPLATE}
    names |= {"bos_token": "<s>"} if adds_begin else {}
    PreTrainedTokenizerFast(tokenizer_object=backend, **names).save_pretrained(folder)
    # Many ordinary tokens end a text too, so that a random model meets one.
    model = build(vocab_size=backend.get_vocab_size(), eos_token_id=end, **shape)
    model.generation_config.eos_token_id = [end, *range(40, 50)]
    model.save_pretrained(folder)
    return folder


def their_results(model, tasks, logits_cache=True, **options):
    from lm_eval.evaluator import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=tasks, include_defaults=False)
    grouped = {name for group in manager.all_groups for name in manager.task_index[group].cfg["task"]}
    names = [name for name in manager.all_tasks if name not in grouped]
    lm = HFLM(str(model), device="cpu", dtype="float32", logits_cache=logits_cache)
    return simple_evaluate(lm, tasks=names, task_manager=manager, **options)["results"]


def compare(capsys, model, tasks, flags, **options):
    """Every metric, standard error and single answer. Returns the answers."""
    command = (
        f"eval --weights {model} --tasks {tasks} --json --train.precision fp32 --train.device cpu {flags}"
    )
    ours, answers = json.loads(megaloom(capsys, *command.split()))["tasks"], take_answers(tasks)
    theirs, expected = their_results(model, tasks, **options), take_answers(tasks)
    assert ours.keys() == theirs.keys()
    for name, metrics in theirs.items():
        numbers = {key.removesuffix(",none"): v for key, v in metrics.items() if "," in key and v != "N/A"}
        assert ours[name].pop("documents") == metrics["sample_len"]
        del ours[name]["shots"]
        assert ours[name] == pytest.approx(numbers, rel=1e-4), name
    assert answers.keys() == expected.keys()
    for document, answer in expected.items():
        same = (
            answer if isinstance(answer, str) else [pytest.approx(answer[0], rel=1e-5, abs=1e-4), answer[1]]
        )
        assert answers[document] == same, document
    print(max(abs(answers[key][0] - each[0]) for key, each in expected.items() if isinstance(each, list)))
    return list(answers.values())


@pytest.fixture(autouse=True)
def _no_survey_of_the_machine(monkeypatch):
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)


@pytest.mark.parametrize(
    ("build", "adds_begin", "shape", "layout"),
    [
        (tiny_llama, True, {"max_position_embeddings": 48}, "--nproc 4 --parallel.tp 2 --parallel.pp 2"),
        (tiny_gpt2, False, {"n_positions": 48}, "--nproc 2"),
    ],
)
def test_each_kind_of_request_gets_the_same_answer(tmp_path, capsys, build, adds_begin, shape, layout):
    model, tasks = save_model(tmp_path / "model", build, adds_begin, **shape), tmp_path / "tasks"
    helpers.write_pairs(tasks, PAIRS)
    helpers.write_texts(tasks, [STORY, STORY * 3, "a"])
    helpers.write_prompts(tasks, PROMPTS, until=["never"], max_gen_toks=20)
    helpers.write_prompts(tasks, PROMPTS, "stops", until=["6=", "-6", *ascii_letters], max_new_tokens=20)
    helpers.write_choices(tasks)
    helpers.write_choices(tasks, "shots", num_fewshot=2)
    group = {"group": "both", "task": ["choices", "shots"], "aggregate_metric_list": [{"metric": "acc"}]}
    (tasks / "both.yaml").write_text(yaml.safe_dump(group))
    # Their cache misreads two requests that have the same tokens, and are split at different places.
    answers = compare(capsys, model, tasks, layout, logits_cache=False)
    assert len({each for each in answers if isinstance(each, str)}) > len(PROMPTS)


def test_a_chat_with_shots_and_a_limit_gets_the_same_answers(tmp_path, capsys):
    model, tasks = save_model(tmp_path / "model", tiny_llama, True), tmp_path / "tasks"
    helpers.write_pairs(tasks, PAIRS[:4], description="Go on.")
    helpers.write_prompts(tasks, PROMPTS[:3], keys={"gen_prefix": "Well, "}, until=["never"], max_gen_toks=8)
    helpers.write_choices(tasks, num_fewshot=0)
    options = {"apply_chat_template": True, "num_fewshot": 2, "limit": 3}
    compare(capsys, model, tasks, "--chat --shots 2 --limit 3", **options)


def test_smollm2_scores_the_same(tmp_path, capsys):
    model, tasks = hub_folder("HuggingFaceTB/SmolLM2-135M"), tmp_path / "tasks"
    helpers.write_pairs(tasks, [*PAIRS[:3], PAIRS[4], ("The United States of", " America")])
    helpers.write_texts(tasks, [STORY, "Café au lait."])
    helpers.write_prompts(tasks, ["The capital of France is", "1, 2, 3,"], until=[".", " 6"], max_gen_toks=8)
    helpers.write_choices(tasks, num_fewshot=1)
    answers = compare(capsys, model, tasks, "")
    assert {each[1] for each in answers if isinstance(each, list)} == {True, False}
    assert " 4, 5," in answers
