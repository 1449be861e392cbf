"""Tasks in local files, which write down each answer that they get."""

import json
from importlib.util import find_spec

import pytest
import yaml

needs_harness = pytest.mark.skipif(find_spec("lm_eval") is None, reason="needs the extra `eval`")

STORY = "The river rose in the night, and by morning the mill stood in a brown lake. Nobody came. "
QUESTIONS = [
    {"question": "The capital of France is", "choices": ["Paris", "a river", "Rome"], "label": 0},
    {"question": "Two and two make", "choices": ["five", "four"], "label": 1},
    {"question": "Ice is", "choices": ["hot", "cold as the night"], "label": 1},
    {"question": "Café, in English, is", "choices": ["coffee", "mill"], "label": 0},
]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    "{{ m.role[0] }}:{{ m.content | trim }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)

_HOOKS = """
import json, os, pathlib, random, time

def note(doc, results):
    with open(pathlib.Path(__file__).with_name("answers.jsonl"), "a") as file:
        print(json.dumps([doc, results[0]]), file=file)
    return {"size": len(results[0]) if isinstance(results[0], str) else results[0][0]}

def moody(doc, results):
    orders = pathlib.Path(__file__).with_name("order")
    if orders.exists():
        order = orders.read_text()
        orders.unlink()
        exec(order)
    return {"size": results[0][0], "chance": random.random()}
"""


def write_task(folder, name, documents, hook=None, **keys):
    folder.mkdir(exist_ok=True)
    (data := folder / f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in documents))
    files = {"data_files": {"test": str(data)}, "cache_dir": str(folder.parent / "datasets")}
    config = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    config |= {"doc_to_text": "{{context}}", "doc_to_target": "{{answer}}", "target_delimiter": ""}
    if hook:
        (folder / "hooks.py").write_text(_HOOKS)
        config["metric_list"] = [{"metric": "size", "aggregation": "mean", "higher_is_better": True}]
    text = yaml.safe_dump(config | keys) + (f"process_results: !function hooks.{hook}\n" if hook else "")
    (folder / f"{name}.yaml").write_text(text)
    return folder / f"{name}.yaml"


def write_choices(folder, name="choices", **keys):
    fields = {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "label"}
    fields |= {"output_type": "multiple_choice", "target_delimiter": " "}
    return write_task(folder, name, QUESTIONS, **fields | keys)


def write_pairs(folder, pairs, name="pairs", hook="note", **keys):
    documents = [{"context": context, "answer": answer} for context, answer in pairs]
    return write_task(folder, name, documents, hook, output_type="loglikelihood", **keys)


def write_prompts(folder, prompts, name="prompts", keys=None, **options):
    documents = [{"context": prompt, "answer": "x", "task": name} for prompt in prompts]
    keys = {"output_type": "generate_until", "generation_kwargs": options} | (keys or {})
    return write_task(folder, name, documents, "note", **keys)


def write_texts(folder, texts):
    documents = [{"context": "", "answer": text} for text in texts]
    return write_task(folder, "texts", documents, output_type="loglikelihood_rolling")


def take_answers(folder):
    lines = (folder / "answers.jsonl").read_text().splitlines()
    (folder / "answers.jsonl").unlink()
    return {json.dumps(document): answer for document, answer in map(json.loads, lines)}
