"""The text recipe on real Transformers and PEFT, with tiny random models."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers

from helpers import run_json, write
from kfp_trainjob.trainer import load_model, recipe
from testbed import tiny_models

METHODS = ["full", "lora", "osft"]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return str(tiny_models.bert(tmp_path_factory.mktemp("bert")))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return str(tiny_models.llama(tmp_path_factory.mktemp("llama")))


def finetune(folder, **parameters):
    return run_json("finetune", *(f"-p{k}={v}" for k, v in parameters.items()), cwd=folder)


@pytest.mark.process
def test_two_nodes_learn_to_classify_and_transformers_opens_the_export(bert, tmp_path):
    rows = [
        f"{word} {n},{label}" for word, label in (("aaa", "yes"), ("zzz", "no")) for n in range(60)
    ]
    data = write(tmp_path, "rows.csv", "\n".join(["text,label", *rows]))
    options = {"method": "lora", "epochs": 6, "learning_rate": 0.01, "batch_size": 4}
    outputs = finetune(tmp_path, model=bert, data=data, num_nodes=2, **options)

    assert outputs["accuracy"] == 1
    classify = transformers.pipeline("text-classification", outputs["model_uri"])
    assert [each["label"] for each in classify(["aaa 77", "zzz 77"])] == ["yes", "no"]
    assert Path(outputs["model_uri"], "model.onnx").exists()


@pytest.mark.process
@pytest.mark.parametrize("method", METHODS)
def test_the_held_out_loss_falls_and_the_merged_export_says_the_same(method, llama, tmp_path):
    def chat(number):
        question = {"role": "user", "content": f"Where is parcel {number}?"}
        return [question, {"role": "assistant", "content": "It sails by owl."}]

    lines = [json.dumps({"messages": chat(number)}) for number in range(40)]
    data = write(tmp_path, "chats.jsonl", "\n".join(lines))
    options = {"task": "sft", "method": method, "learning_rate": 0.01, "batch_size": 4}
    outputs = finetune(tmp_path, model=llama, data=data, **options)

    scores = outputs["scores"]
    # A random model spreads its guess evenly over the vocabulary.
    assert scores["base_loss"] == pytest.approx(math.log(257), rel=0.03)
    assert scores["loss"] < scores["base_loss"] - 0.1
    assert not list(Path(outputs["model_uri"]).glob("adapter*"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(outputs["model_uri"])
    ids = tokenizer.apply_chat_template(chat(77), return_tensors="pt")["input_ids"]
    merged = transformers.AutoModelForCausalLM.from_pretrained(outputs["model_uri"])
    trained = load_model(next(tmp_path.glob("*/checkpoints/*/final"))).net
    torch.testing.assert_close(merged(ids).logits, trained(ids).logits, atol=1e-4, rtol=1e-3)


def turns(number):
    said = zip(["human", "gpt"] * 2, [f"{number}", "A", "b", "C"], strict=True)
    return {"conversations": [{"from": role, "value": text} for role, text in said]}


@pytest.mark.parametrize(
    ("record", "answers"),
    [
        (lambda n: {"prompt": f"Say {n}:", "completion": " Yes"}, " Yes<end>"),
        (turns, "A<end>C<end>"),
    ],
    ids=["completion", "chat"],
)
def test_the_loss_is_on_the_answers_only(record, answers, llama, tmp_path):
    data = write(tmp_path, "a.json", json.dumps(list(map(record, range(5)))))
    plan = recipe.build("text", {"model": llama, "data": str(data), "task": "sft"})
    _, wanted = plan.train_data()[0]
    assert tiny_models.tokenizer().decode(wanted[wanted >= 0]) == answers


@pytest.mark.parametrize("method", ["lora", "osft"])
def test_a_classifiers_head_and_adapters_learn_and_merge(method, bert):
    plan = recipe.build("text", {"model": bert, "data": "unused", "method": method}, ["a", "b"])
    model = plan.model()
    trained = [name for name, each in model.named_parameters() if each.requires_grad]
    parts = ("classifier", "query", "embed")
    assert [part for part in parts if any(part in name for name in trained)] == list(parts[:2])
    assert type(model.merged()) is transformers.BertForSequenceClassification
