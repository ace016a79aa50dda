"""Fine-tunes a Hugging Face model, to classify texts or to answer."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer.data import sources, splits, texts
from kfp_trainjob.trainer.packed import Packed
from kfp_trainjob.trainer.recipe import Recipe
from kfp_trainjob.trainer.recipes import text_models
from kfp_trainjob.trainer.recipes.text_models import PAD
from kfp_trainjob.trainer.schedules import warm_up_and_decay

_RATES = {"full": 5e-5, "lora": 3e-4, "osft": 1e-4}


def recipe(
    *,
    model: str,
    data: str,
    task: str,
    method: str,
    text_column: str,
    label_column: str,
    max_length: int,
    epochs: int,
    batch_size: int,
    learning_rate: float,
    seed: int,
    classes: Sequence[str] | None = None,
) -> Recipe:
    """`classes` are those of a trained model that is built again."""
    sources.direct_model_caches()
    pack = functools.cache(lambda: texts.pack(data, task, text_column, label_column, seed))
    if classes is None:
        pack().announce("text")
    is_sft = task == "sft"
    names = [] if is_sft else classes or pack().classes

    def dataset(part: int) -> Packed:
        tokenizer = text_models.tokenizer_of(model)
        length = min(max_length, tokenizer.model_max_length)
        encode = functools.partial(_with_answer if is_sft else _with_label, tokenizer, length)
        return Packed(pack(), part, names, encode, is_ragged=True)

    def optimizer(parameters: Any) -> torch.optim.Optimizer:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        return torch.optim.AdamW(trained, lr=learning_rate or _RATES[method])

    sft = {"loss": mean_loss, "metrics": answer_scores, "task": "custom"}
    own: dict[str, Any] = sft if is_sft else {}
    has_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(False)
    return Recipe(
        model=lambda: (text_models.Answering if is_sft else text_models.Tuned)(
            model, method, names
        ),
        train_data=lambda: dataset(splits.TRAIN),
        validation_data=lambda: dataset(splits.VALIDATION),
        test_data=lambda: dataset(splits.TEST),
        optimizer=optimizer,
        schedule=warm_up_and_decay,
        clip_norm=1.0,
        precision="bfloat16" if has_bf16 else "float32",
        classes=names,
        epochs=epochs,
        batch_size=batch_size,
        seed=seed,
        **own,
    )


def mean_loss(tallies: Tensor, _: object = None) -> Tensor:
    return tallies[:, 0].sum() / tallies[:, 2].sum().clamp(min=1)


def answer_scores(tallies: Tensor, _: object = None) -> dict[str, Tensor]:
    return {
        "accuracy": tallies[:, 1].sum() / tallies[:, 2].sum(),
        "perplexity": mean_loss(tallies).exp(),
    }


def _padded(ids: list[int], length: int) -> Tensor:
    return torch.tensor(ids + [PAD] * (length - len(ids)))


def _with_label(tokenizer: Any, length: int, content: bytes, label: int) -> tuple[Tensor, int]:
    ids = tokenizer(content.decode(), truncation=True, max_length=length)["input_ids"]
    return _padded(ids, length), label


def _with_answer(tokenizer: Any, length: int, content: bytes, _: int) -> tuple[Tensor, Tensor]:
    """A text that is too long loses its start, since the answers are what is learnt."""
    exchange = json.loads(content)
    text, spans = _written_out(tokenizer, exchange)
    is_templated = isinstance(exchange, list) and bool(tokenizer.chat_template)
    found = tokenizer(text, add_special_tokens=not is_templated, return_offsets_mapping=True)
    answer = [
        token if any(start < end <= stop for start, stop in spans) else PAD
        for token, (_, end) in zip(found["input_ids"], found["offset_mapping"], strict=True)
    ]
    rows = torch.stack([_padded(ids[-length:], length) for ids in (found["input_ids"], answer)])
    return rows, rows[1]


def _written_out(tokenizer: Any, exchange: Any) -> tuple[str, list[tuple[int, int]]]:
    """The whole text, and where its answers are."""
    if isinstance(exchange, dict):
        prompt, answer = exchange["prompt"], exchange["completion"]
        gap = "" if prompt[-1].isspace() or answer[0].isspace() else "\n"
        text = f"{prompt}{gap}{answer}{tokenizer.eos_token}"
        return text, [(len(prompt + gap), len(text))]

    def upto(count: int, *, asks: bool = False) -> str:
        if tokenizer.chat_template:
            options = {"tokenize": False, "add_generation_prompt": asks}
            return str(tokenizer.apply_chat_template(exchange[:count], **options))
        ends = {"assistant": tokenizer.eos_token}
        turns = (
            f"{m['role']}: {m['content']}{ends.get(m['role'], '')}\n" for m in exchange[:count]
        )
        return "".join(turns) + "assistant:" * asks

    text = upto(len(exchange))
    turns = [i for i, message in enumerate(exchange) if i and message["role"] == "assistant"]
    pairs = [(upto(i, asks=True), upto(i + 1)) for i in turns]
    # Some templates write an earlier turn in another way once a later one follows.
    spans = [(len(a), len(b)) for a, b in pairs if text.startswith(b) and b.startswith(a)]
    if not spans:
        raise UsageError(
            "The model's chat template does not continue its own prompt, so no answer is found.",
            fix="Give the records as prompt and completion, written out as the model expects.",
        )
    return text, spans
