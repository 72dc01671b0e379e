"""Tiny random decoders, saved with a tokenizer that makes a token of each byte, and a chat template."""

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END = "<|end|>"
VOCABULARY = 288  # more than the tokenizer has, as in many real models
POSITIONS = 128
TEXTS = ["The fleet sails at dawn, and nobody knows why.", "Hello", "One, two, three, four"]

_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": POSITIONS,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
    "initializer_range": 0.1,  # with less, each token would only predict itself
}
_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 128}
_OWN = {
    "llama": {**_GROUPED, "tie_word_embeddings": True},
    "mistral": {**_GROUPED, "sliding_window": 4},
    "mixtral": {**_GROUPED, "num_local_experts": 4},
    "gemma3_text": {
        **_GROUPED,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "sliding_window": 4,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "gemma4_text": {
        **_GROUPED,
        "num_hidden_layers": 3,
        "num_kv_shared_layers": 1,
        "head_dim": 16,
        "sliding_window": 4,
        "layer_types": ["sliding_attention", "full_attention", "full_attention"],
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
    },
    "qwen3": {**_GROUPED, "head_dim": 32},
    "phi3": _GROUPED,
    "gpt_neox": {"intermediate_size": 128},
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 32, "init_std": 0.1},
}


def save_decoder(folder, model_type="llama", seed=0, **settings):
    """Returns the model. `settings` go to its config."""
    torch.manual_seed(seed)
    config = tf.AutoConfig.for_model(model_type, **{**_COMMON, **_OWN.get(model_type, {}), **settings})
    model = tf.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model


def byte_tokenizer():
    tokens = [END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=END, pad_token=END, chat_template=_CHAT_TEMPLATE
    )
