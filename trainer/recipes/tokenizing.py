"""Turns texts and chats into token ids, with the tokenizer that a model was trained with."""

import json
import os
from typing import Any

import torch
from torch import Tensor

from kfp_trainjob.contract import env, records
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.storage.checkpoints import Committed
from kfp_trainjob.trainer import preparation
from kfp_trainjob.trainer.data.texts import BETWEEN_TEXTS
from kfp_trainjob.trainer.preparation import Preparation
from kfp_trainjob.trainer.recipes.text_models import PAD, from_pretrained

_SAMPLE = "A Text,  with Ünïcode:\n\t12345 isn't 猫 unbelievably https://a.b/c 🙂"
_WRITE_IT_OUT = "Give the records as prompt and completion, written out as the model expects."


def load(name: str) -> Any:
    # The model is trained without segment ids, so its export must get none for a pair either.
    inputs = ["input_ids", "attention_mask"]
    tokenizer = from_pretrained("AutoTokenizer", name, model_input_names=inputs)
    tokenizer.padding_side = "right"
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def digest_of(tokenizer: Any) -> str:
    """Return a digest of what a tokenizer does. Its files change with the library's release."""
    ids = tokenizer(_SAMPLE, _SAMPLE)["input_ids"], tokenizer.eos_token_id, tokenizer.pad_token_id
    return records.digest_of([tokenizer.get_vocab(), ids, tokenizer.chat_template])


def of_model(base: str, prepared: Preparation) -> Any:
    """Return the stored tokenizer. A save of a series has only its digest, to check the base's."""
    if folder := prepared.stored_tokenizer():
        return load(str(folder))
    tokenizer = load(base)
    if prepared.tokenizer and digest_of(tokenizer) != prepared.tokenizer:
        raise UsageError(
            f"The tokenizer of {base} is not the one that these weights were trained with.",
            fix="Restore that tokenizer, or use the job's final checkpoint, which holds it.",
        )
    return tokenizer


def to_train(base: str) -> Any:
    """Return the tokenizer that belongs to the first weights, which may be a warm start's."""
    if not (folder := os.environ.get(env.WARM_START_DIR)):
        return load(base)
    preparation.fetch_tokenizer(start := Committed.open(folder))
    return of_model(base, Preparation.of(start.manifest.details.model))


def with_label(tokenizer: Any, length: int, content: bytes, label: int) -> tuple[Tensor, int]:
    ids = tokenizer(*_texts(content), truncation=True, max_length=length)["input_ids"]
    return _padded(ids, length), label


def with_answer(tokenizer: Any, length: int, content: bytes, _: int) -> tuple[Tensor, Tensor]:
    """A text that is too long loses its start, since the answers are what is learnt."""
    exchange = json.loads(content)
    text, spans = _written_out(tokenizer, exchange)
    found = _tokenized(tokenizer, exchange, text)
    answer = [
        token if any(start < end <= stop for start, stop in spans) else PAD
        for token, (_, end) in zip(found["input_ids"], found["offset_mapping"], strict=True)
    ]
    rows = torch.stack([_padded(ids[-length:], length) for ids in (found["input_ids"], answer)])
    return rows, rows[1]


def is_text_cut(tokenizer: Any, length: int, content: bytes) -> bool:
    if 2 * len(content) < length - 8:  # It has too few bytes for that many tokens.
        return False
    ids = tokenizer(*_texts(content), truncation=True, max_length=length + 1)["input_ids"]
    return len(ids) > length


def is_exchange_cut(tokenizer: Any, length: int, content: bytes) -> bool:
    """It also refuses a chat of which the model's template would lose a part."""
    exchange = json.loads(content)
    text, spans = _written_out(tokenizer, exchange)
    if isinstance(exchange, list):
        answers = sum(message["role"] == "assistant" for message in exchange[1:])
        if len(spans) < answers:
            raise UsageError(
                "The model's chat template writes an answer in another way once a turn follows, "
                f"so only {len(spans)} of the chat's {answers} answers would be learnt.",
                fix=f"Give chats with one answer each. {_WRITE_IT_OUT}",
            )
        for number, message in enumerate(exchange, 1):
            # A template may change the spaces, but has to keep the words.
            if "".join(message["content"].split()) not in "".join(text.split()):
                raise UsageError(
                    f"The model's chat template drops text of turn {number}, the "
                    f"{message['role']}'s.",
                    fix=_WRITE_IT_OUT,
                )
    return len(_tokenized(tokenizer, exchange, text)["input_ids"]) > length


def _texts(content: bytes) -> list[str]:
    return [text.decode() for text in content.split(BETWEEN_TEXTS)]


def _padded(ids: list[int], length: int) -> Tensor:
    return torch.tensor(ids + [PAD] * (length - len(ids)))


def _tokenized(tokenizer: Any, exchange: Any, text: str) -> Any:
    is_templated = isinstance(exchange, list) and bool(tokenizer.chat_template)
    return tokenizer(text, add_special_tokens=not is_templated, return_offsets_mapping=True)


def _written_out(tokenizer: Any, exchange: Any) -> tuple[str, list[tuple[int, int]]]:
    """Return the whole text, and where its answers are."""
    if isinstance(exchange, dict):
        prompt, answer = exchange["prompt"], exchange["completion"]
        gap = "" if prompt[-1].isspace() or answer[0].isspace() else "\n"
        text = f"{prompt}{gap}{answer}{tokenizer.eos_token}"
        return text, [(len(prompt + gap), len(text))]

    def upto(count: int, *, asks: bool = False) -> str:
        if tokenizer.chat_template:
            options = {"tokenize": False, "add_generation_prompt": asks}
            try:
                return str(tokenizer.apply_chat_template(exchange[:count], **options))
            except Exception as error:  # A template can raise anything.
                raise UsageError(
                    f"The model's chat template refuses the chat: {error}", fix=_WRITE_IT_OUT
                ) from error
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
            fix=_WRITE_IT_OUT,
        )
    return text, spans
