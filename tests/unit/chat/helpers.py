import json
from itertools import chain, groupby

from megaloom.data import DataConfig, DataRequest

TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
CHATML = "{% for m in messages %}" + TURN + "{% endfor %}" + PROMPT


def talk(*texts):
    """The user and the assistant in turn."""
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def numbered(count):
    return [{"messages": talk(f"Q{i}" + " and" * (i % 7), f"A{i}" + " or" * (i % 5))} for i in range(count)]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def build(conversations, tokenizer, objective="next_token", **fields):
    fields = {"seq_length": 256, "split": "100", **fields}
    config = DataConfig(conversations=conversations, tokenizer=tokenizer, **fields)
    return DataRequest(config, 1, 50_000, 0, 0, 0, objective={"name": objective}).build()


def unpack(dataset):
    """Each sequence's ids, and its runs of labels that are in the loss."""
    found = []
    for sample in chain(*getattr(dataset, "sources", [dataset])):  # The training set has no end.
        real = ~sample["padding_mask"]
        assert not sample["loss_mask"][~real].any()
        for document in sample["document_ids"][real].unique():
            own = {
                name: values[sample["document_ids"] == document].tolist() for name, values in sample.items()
            }
            assert not any(own["padding_mask"]) and own["position_ids"] == list(range(len(own["tokens"])))
            assert own["labels"][:-1] == own["tokens"][1:] and own["loss_mask"][-1] == 0
            runs = groupby(zip(own["loss_mask"], own["labels"], strict=True), lambda pair: pair[0])
            found.append((own["tokens"], [[label for _, label in run] for trained, run in runs if trained]))
    return sorted(found)
