"""Tiny bases, and adapters of them whose every weight is away from where it starts."""

import json
import warnings

import peft
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["[PAD]", "[UNK]", *"abcdefghijklmnopqrstuvwxyz"]
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def save_tokenizer(folder, words=WORDS):
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="[PAD]", unk_token="[UNK]"
    )
    tokenizer.save_pretrained(folder)


def save_base(folder, name="BertForMaskedLM", seed=0, **settings):
    torch.manual_seed(seed)
    cls = getattr(transformers, name)
    sizes = {"vocab_size": len(WORDS), "max_position_embeddings": 16, "initializer_range": 0.3, **SIZES}
    cls(cls.config_class(**sizes | settings)).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def save_adapter(folder, base, auto="AutoModel", config=None, seed=1, rows=None, **loading):
    """Returns the model as it was at the end of its training."""
    torch.manual_seed(seed)
    model = getattr(transformers, auto).from_pretrained(base, **loading)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(model, config or peft.LoraConfig(r=2))
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data += torch.randn_like(weight) / 5
        model.save_pretrained(folder)
    return model.eval()


def edit_settings(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
