"""Random one-layer models of real architectures, with a byte tokenizer. Nothing is downloaded."""

END = "<end>"
CHAT = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
_SIZES |= {"num_attention_heads": 2, "vocab_size": 257}


def bert(folder, seed=0):
    """An encoder without a head, as pretrained ones are published."""
    import transformers

    config = transformers.BertConfig(pad_token_id=0, **_SIZES)
    return _save(transformers.BertModel, config, folder, seed)


def llama(folder, seed=0):
    import transformers

    config = transformers.LlamaConfig(bos_token_id=None, eos_token_id=0, **_SIZES)
    return _save(transformers.LlamaForCausalLM, config, folder, seed)


def tokenizer(letters=None):
    import tokenizers
    import transformers

    letters = [END, *(letters or sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))]
    raw = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, []))
    raw.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    raw.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=raw, eos_token=END, chat_template=CHAT
    )


def _save(kind, config, folder, seed):
    import torch

    torch.manual_seed(seed)
    kind(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
