"""An ordinary Trainer script. Only the line with the callback is new."""

import os

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

from kfp_trainjob.trainer import TransformersCallback

torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
model = BertForSequenceClassification(BertConfig(vocab_size=20, num_hidden_layers=1, **sizes))
data = [{"input_ids": ids, "labels": int(ids[0] > 9)} for ids in torch.randint(20, (2000, 8))]
quiet = {"save_strategy": "no", "disable_tqdm": True}
# Without a GPU, Transformers joins the other nodes only when it is told to use the CPU.
arguments = TrainingArguments("runs", use_cpu=not torch.cuda.is_available(), **quiet)

trainer = Trainer(model, arguments, train_dataset=data)
trainer.add_callback(TransformersCallback(trainer))
trainer.train()
trainer.save_model(os.environ.get("KFP_TRAINJOB_OUTPUT_DIR", "model"))
