"""One epoch of Transformers' Trainer with its defaults: text classification, or SFT on chats."""

import csv
import json
from collections.abc import Iterator
from typing import Any

import torch
import transformers
import wiring

IGNORED = -100

parser = wiring.parser(__doc__)
parser.add_argument("model")
parser.add_argument("table", help="A CSV file of reviews, or for sft a JSON Lines file of chats.")
parser.add_argument("max_length", type=int)
parser.add_argument("padding", choices=["max_length", "longest"])
parser.add_argument("--task", choices=["classification", "sft"], default="classification")
parser.add_argument("--batch-size", type=int, default=16)
parser.add_argument("--mark-every", type=int, default=1, help="Steps between two timed lines.")
options = parser.parse_args()
device = torch.device(options.device)
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
lengths = {"truncation": True, "max_length": options.max_length, "padding": options.padding}


def reviews() -> Iterator[dict[str, Any]]:
    with open(options.table, newline="") as file:
        for row in csv.DictReader(file):
            yield {**tokenizer(row["text"], **lengths), "label": int(row["label"] == "fresh")}


def chats() -> Iterator[dict[str, Any]]:
    """Only the answer counts in the loss, as in our recipe."""
    with open(options.table) as file:
        for messages in (json.loads(line)["messages"] for line in file):
            whole = tokenizer.apply_chat_template(messages, **lengths)
            prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)
            start = len(prompt["input_ids"])
            yield {**whole, "labels": [IGNORED] * start + whole["input_ids"][start:]}


class Steps(transformers.TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % options.mark_every == 0 or state.global_step == state.max_steps:
            wiring.mark(f"step {state.global_step}/{state.max_steps}", device)


if options.task == "sft":
    kind, data = transformers.AutoModelForCausalLM, list(chats())
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
else:
    kind, data = transformers.AutoModelForSequenceClassification, list(reviews())
    collator = transformers.DataCollatorWithPadding(tokenizer)
arguments = transformers.TrainingArguments(
    "unused",
    per_device_train_batch_size=options.batch_size,
    num_train_epochs=1,
    save_strategy="no",
    disable_tqdm=True,
    use_cpu=device.type == "cpu",
    # Our recipe's precision: float32 weights, with bf16 arithmetic where the GPU has it.
    bf16=device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False),
)
model = kind.from_pretrained(options.model, dtype=torch.float32)
transformers.Trainer(model, arguments, collator, data, callbacks=[Steps()]).train()
