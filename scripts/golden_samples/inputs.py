"""Makes the samples' data and their random base models."""

import csv
import gzip
import json
import random
import struct

import numpy
import torch
from PIL import Image
from torch import nn

# Every data set comes split, so that its scores do not depend on a release's rule for splitting.
SPLITS = {"train": 8, "val": 2, "test": 4}
OPINIONS = {
    "negative": ["bad", "dull", "poor"],
    "neutral": ["fair", "plain", "usual"],
    "positive": ["good", "great", "fine"],
}
NOUNS = ["film", "story", "cast", "music", "ending", "book"]
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} [END] {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def _blocks(generator, shape, size):
    """Return a picture of large random squares, which compresses well."""
    return generator.integers(0, 256, shape, "uint8").repeat(size, 0).repeat(size, 1)


def write_idx_files(folder):
    folder.mkdir()
    generator = numpy.random.default_rng(0)
    for prefix, size in (("train", 20), ("t10k", 10)):
        images = numpy.stack([_blocks(generator, (4, 4), 7) for _ in range(size)])
        labels = numpy.arange(size, dtype="uint8") % 10
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            content = gzip.compress(header + array.tobytes())
            (folder / f"{prefix}-{name}-ubyte.gz").write_bytes(content)
    return str(folder)


def write_image_folders(folder):
    generator = numpy.random.default_rng(0)
    for split, size in SPLITS.items():
        for channel, colour in enumerate(["red", "green", "blue"]):
            (folder / split / colour).mkdir(parents=True)
            for number in range(size // 2):
                pixels = _blocks(generator, (4, 6, 3), 10) // 2
                pixels[..., channel] += 100
                Image.fromarray(pixels).save(folder / split / colour / f"{number}.png")
    return str(folder)


def write_texts(folder, task):
    folder.mkdir()
    rows = {split: [] for split in SPLITS}
    for label, words in OPINIONS.items():
        texts = [f"the {noun} was {word}" for noun in NOUNS for word in words]
        random.Random(label).shuffle(texts)
        for split, size in SPLITS.items():
            rows[split] += [
                (texts.pop() + f" and {words[0]}" * (n % 3), label) for n in range(size)
            ]
    for split, pairs in rows.items():
        if task == "classification":
            with (folder / f"{split}.csv").open("w", newline="") as file:
                csv.writer(file).writerows([("text", "label"), *pairs])
        else:
            chats = (
                [{"role": "user", "content": text}, {"role": "assistant", "content": f"a {label}"}]
                for text, label in pairs
            )
            lines = (json.dumps({"messages": chat}) + "\n" for chat in chats)
            (folder / f"{split}.jsonl").write_text("".join(lines))
    return str(folder)


def write_base_model(folder, task):
    """Write a random DistilBERT to classify with, or a random Llama to answer with."""
    import tokenizers
    import transformers

    words = ["[PAD]", "[UNK]", "[END]", "user", "assistant", "the", "a", "was", "and", *NOUNS]
    words += [*OPINIONS, *(word for each in OPINIONS.values() for word in each)]
    vocabulary = {word: number for number, word in enumerate(words)}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="[UNK]"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter,
        pad_token="[PAD]",
        unk_token="[UNK]",
        eos_token="[END]",
        model_max_length=32,
        model_input_names=["input_ids", "attention_mask"],
    )
    torch.manual_seed(0)
    # Large weights make the outputs depend on every layer.
    shared = {"vocab_size": len(words), "max_position_embeddings": 32, "initializer_range": 0.3}
    if task == "classification":
        config = transformers.DistilBertConfig(
            dim=8, hidden_dim=16, n_layers=1, n_heads=2, **shared
        )
        model = transformers.DistilBertForMaskedLM(config)
    else:
        tokenizer.chat_template = CHAT_TEMPLATE
        sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1}
        tokens = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 2}
        config = transformers.LlamaConfig(num_attention_heads=2, **sizes, **tokens, **shared)
        model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def thin_out(model, examples, units=4):
    """Zero all but a few units of each layer of a ReLU network, and scale those to stay active.

    A zeroed unit gets no gradient, so the weights still compress after a real training.
    """
    layers = [each for each in model.modules() if isinstance(each, nn.Conv2d | nn.Linear)]
    generator = torch.Generator().manual_seed(0)

    def thin(layer, given):
        (inputs,) = given
        kept = len(layer.weight) if layer is layers[-1] else units
        layer.weight.normal_(generator=generator)
        layer.weight[kept:], layer.bias[:] = 0, 0
        layer.weight[:, ~inputs.transpose(0, 1).flatten(1).any(1)] = 0
        activations = layer.forward(inputs).transpose(0, 1).flatten(1)[:kept]
        spread = activations.std()
        layer.weight /= spread
        layer.bias[:kept] = 1 - activations.mean(1) / spread

    hooks = [layer.register_forward_pre_hook(thin) for layer in layers]
    model(examples)
    for hook in hooks:
        hook.remove()
