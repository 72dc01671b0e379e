"""Tiny random encoder-decoders, saved with all that they need to generate."""

import torch
import transformers as tf

from tests.support.generation import VOCABULARY, byte_tokenizer

_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 260}
_STACKS = {
    **{f"{stack}_attention_heads": 2 for stack in ("encoder", "decoder")},
    **{f"{stack}_ffn_dim": 64 for stack in ("encoder", "decoder")},
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 1,
    "bos_token_id": 261,
    "init_std": 0.3,  # with less, the output would not depend on the input
}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_heads": 2, "num_layers": 1, "initializer_factor": 2.0}


def save_text_model(folder, model_type="t5", seed=0, **settings):
    """Returns the model. `settings` go to its config."""
    torch.manual_seed(seed)
    own = _T5 if "t5" in model_type else {**_STACKS, "max_position_embeddings": 64, "forced_eos_token_id": 0}
    config = tf.AutoConfig.for_model(model_type, **{**_TOKENS, **own, **settings})
    return _saved(tf.AutoModelForSeq2SeqLM.from_config(config), folder)


def save_whisper(folder):
    """It hears one second, and finds out which of two languages that is in."""
    torch.manual_seed(0)
    sizes = {"num_mel_bins": 16, "max_source_positions": 50, "max_target_positions": 32}
    config = tf.WhisperConfig(**_TOKENS, **_STACKS, **sizes, begin_suppress_tokens=None)
    model = tf.WhisperForConditionalGeneration(config)
    model.generation_config = tf.GenerationConfig(
        decoder_start_token_id=260,
        eos_token_id=0,
        pad_token_id=0,
        is_multilingual=True,
        lang_to_id={"<|en|>": 262, "<|fr|>": 263},
        task_to_id={"transcribe": 264, "translate": 265},
        no_timestamps_token_id=VOCABULARY - 1,
        forced_decoder_ids=[[1, None], [2, 264]],
        begin_suppress_tokens=[0],
        suppress_tokens=list(range(257, VOCABULARY)),
    )
    tf.WhisperFeatureExtractor(feature_size=16, chunk_length=1).save_pretrained(folder)
    return _saved(model, folder)


def save_trocr(folder):
    """Its encoder is narrower than its decoder, so a projection lies between them."""
    torch.manual_seed(0)
    encoder = tf.ViTConfig(
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        image_size=32,
        patch_size=8,
        initializer_range=0.3,
    )
    decoder = tf.TrOCRConfig(**_TOKENS, **_STACKS, max_position_embeddings=64)
    config = tf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    model = tf.VisionEncoderDecoderModel(config)
    model.generation_config.update(decoder_start_token_id=260, eos_token_id=0, pad_token_id=0)
    tf.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return _saved(model, folder)


def _saved(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model.eval()
