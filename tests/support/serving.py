"""A tiny model of texts, whose release takes fewer tokens than the model does."""

import torch
import transformers as tf

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "the", "cat", "dog", "sat"]
TEXTS = ["a cat", "The dog sat", "", "the cat sat a dog sat", "a dog"]


def add_tagger(fleet):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = tf.BertConfig(
        vocab_size=len(WORDS), **sizes, id2label={0: "other", 1: "animal"}, initializer_range=0.5
    )
    model = tf.BertForTokenClassification(config)
    tokenizer = tf.BertTokenizer({word: number for number, word in enumerate(WORDS)}, model_max_length=16)
    for part in (model, tokenizer):
        part.save_pretrained(fleet.folder / "tagger")
    (fleet.folder / "tagger/config_sentence_transformers.json").write_text('{"prompts": {"pet": "the dog "}}')
    dims = {"batch": {"min": 2, "opt": 2, "max": 3}, "sequence": {"min": 4, "opt": 4, "max": 8}}
    fleet.models["tagger"] = {"name": "tagger", "source": "tagger", "dims": dims, "precisions": ["fp32"]}
    return model.eval()
