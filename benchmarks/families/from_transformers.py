"""transformers' families, each as the folder that `save_pretrained` writes."""

import inspect
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers

from families.saved import SAMPLES, Saved, enliven

_WORDS, _PIXELS, _RATE = 128, 64, 16_000
_PAD, _START, _END = 1, 0, 3
# The value that a field of any config gets, if it has a number there.
_SMALL = {
    1: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers "
    "num_key_value_heads",
    2: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_experts_per_tok num_conv_pos_embedding_groups",
    4: "num_local_experts num_experts n_routed_experts",
    8: "sliding_window local_attention rotary_dim num_queries",
    16: "head_dim d_kv d_head embedding_size num_conv_pos_embeddings patch_size",
    32: "hidden_size d_model n_embd dim word_embed_proj_dim projection_dim projection_size "
    "pooler_hidden_size decoder_hidden_size classifier_proj_size output_hidden_size",
    64: "intermediate_size ffn_dim d_ff hidden_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size "
    "shared_expert_intermediate_size max_position_embeddings n_positions d_inner",
    _WORDS: "vocab_size",
}
_FIELDS = {name: value for value, names in _SMALL.items() for name in names.split()} | {
    "image_size": _PIXELS,
    "initializer_range": 0.1,
    "pad_token_id": _PAD,
    "bos_token_id": _START,
    "cls_token_id": _START,
    "eos_token_id": _END,
    "sep_token_id": _END,
}


@dataclass(frozen=True)
class Family:
    cls: str
    config: dict[str, Any] = field(default_factory=dict)  # what the rule above does not make small
    keys: dict[str, Any] = field(default_factory=dict)  # in the zoo
    processor: str = "ViTImageProcessor"


_STAGES = {"depths": [1, 1, 1, 1], "hidden_sizes": [16, 32, 32, 64]}
_SWIN = {"depths": [2, 1], "num_heads": [2, 2], "embed_dim": 16, "patch_size": 4, "window_size": 4}
_WAVES = {"conv_dim": [16] * 7}
_RESNET = {"model_type": "resnet", "embedding_size": 16, **_STAGES}
_ALL_STAGES = {"out_features": ["stage1", "stage2", "stage3", "stage4"]}
_TWO = {"num_hidden_layers": 2}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "head_dim": 8}

FAMILIES = {
    # Encoders
    "bert": Family("BertForSequenceClassification"),
    "distilbert": Family("DistilBertForQuestionAnswering"),
    "roberta": Family("RobertaForTokenClassification", {"max_position_embeddings": 66}),
    "xlm-roberta": Family("XLMRobertaForMaskedLM", {"max_position_embeddings": 66}),
    "mpnet": Family("MPNetModel", {"max_position_embeddings": 66}),
    "albert": Family("AlbertForSequenceClassification"),
    "electra": Family("ElectraForSequenceClassification"),
    "deberta-v2": Family(
        "DebertaV2ForSequenceClassification",
        {"relative_attention": True, "position_buckets": 16, "pos_att_type": ["p2c", "c2p"]},
    ),
    "modernbert": Family("ModernBertForSequenceClassification", _TWO),
    # Decoders, as one pass
    "gpt2": Family("GPT2LMHeadModel"),
    "llama": Family("LlamaForCausalLM"),
    "qwen2": Family("Qwen2ForSequenceClassification"),
    "qwen3": Family("Qwen3ForCausalLM"),
    "mistral": Family("MistralForCausalLM"),
    "gemma3": Family("Gemma3ForCausalLM"),
    "phi3": Family("Phi3ForCausalLM"),
    "opt": Family("OPTForCausalLM"),
    "gpt-neox": Family("GPTNeoXForCausalLM"),
    "bloom": Family("BloomForCausalLM"),
    # Mixtures of experts
    "mixtral": Family("MixtralForCausalLM"),
    "qwen3-moe": Family("Qwen3MoeForCausalLM"),
    "gpt-oss": Family("GptOssForCausalLM"),
    "deepseek-v3": Family(
        "DeepseekV3ForCausalLM",
        _LATENT
        | {"v_head_dim": 16, "num_key_value_heads": 2, "first_k_dense_replace": 0}
        | {"n_group": 2, "topk_group": 1},
    ),
    # Encoders with decoders
    "bart": Family("BartForSequenceClassification"),
    "t5": Family("T5ForSequenceClassification", {"decoder_start_token_id": _PAD}),
    "marian": Family("MarianMTModel", {"decoder_start_token_id": _PAD}, {"submodule": "encoder"}),
    # Vision
    "vit": Family("ViTForImageClassification"),
    "dinov2": Family("Dinov2Model"),
    "swin": Family("SwinForImageClassification", _SWIN),
    "resnet": Family("ResNetForImageClassification", _STAGES),
    "convnext": Family("ConvNextForImageClassification", _STAGES | {"patch_size": 4}),
    "depth-anything": Family(
        "DepthAnythingForDepthEstimation",
        {"reassemble_hidden_size": 32, "neck_hidden_sizes": [8, 8, 16, 16], "fusion_hidden_size": 16}
        | {"backbone_config": {"num_hidden_layers": 4, "out_indices": [1, 2, 3, 4]}},
    ),
    # Detection and segmentation
    "detr": Family(
        "DetrForObjectDetection",
        {"backbone_config": _RESNET | {"out_features": ["stage4"]}},
        processor="DetrImageProcessor",
    ),
    "yolos": Family(
        "YolosForObjectDetection",
        {"image_size": [_PIXELS, _PIXELS], "num_detection_tokens": 8},
        processor="YolosImageProcessor",
    ),
    "rt-detr": Family(
        "RTDetrForObjectDetection",
        {"encoder_hidden_dim": 32, "encoder_in_channels": [32, 32, 64], "decoder_in_channels": [32, 32, 32]}
        | {"backbone_config": _STAGES | {"out_indices": [2, 3, 4]}},
        processor="RTDetrImageProcessor",
    ),
    "segformer": Family("SegformerForSemanticSegmentation", _STAGES | {"num_attention_heads": [1, 2, 2, 2]}),
    "upernet": Family(
        "UperNetForSemanticSegmentation",
        {"backbone_config": _STAGES | _ALL_STAGES, "use_auxiliary_head": False},
    ),
    "mask2former": Family(
        "Mask2FormerForUniversalSegmentation",
        {"backbone_config": _RESNET | _ALL_STAGES, "decoder_layers": 2, "dim_feedforward": 64}
        | {"feature_size": 32, "mask_feature_size": 32, "hidden_dim": 32, "encoder_feedforward_dim": 64},
    ),
    # Audio
    "wav2vec2": Family("Wav2Vec2ForCTC", _WAVES, processor="Wav2Vec2FeatureExtractor"),
    "hubert": Family("HubertForSequenceClassification", _WAVES, processor="Wav2Vec2FeatureExtractor"),
    "wavlm": Family("WavLMModel", _WAVES, processor="Wav2Vec2FeatureExtractor"),
    "whisper": Family(
        "WhisperForConditionalGeneration",
        {"max_source_positions": 50},
        {"submodule": "encoder"},
        "WhisperFeatureExtractor",
    ),
    "ast": Family("ASTForAudioClassification", {"max_length": 32}, processor="ASTFeatureExtractor"),
    # Two towers
    "clip": Family("CLIPModel"),
    "siglip": Family("SiglipModel"),
}
_SQUARE = {"size": {"height": _PIXELS, "width": _PIXELS}}
_BY_EDGES = {"size": {"shortest_edge": _PIXELS, "longest_edge": 96}}
_PROCESSORS = {
    "ViTImageProcessor": _SQUARE,
    "RTDetrImageProcessor": _SQUARE,
    "DetrImageProcessor": _BY_EDGES,
    "YolosImageProcessor": _BY_EDGES,
    "Wav2Vec2FeatureExtractor": {},
    "WhisperFeatureExtractor": {"chunk_length": 1},
    "ASTFeatureExtractor": {"max_length": 32},
}
_DERIVED = {"layer_types", "mlp_layer_types", "stage_names", "out_features", "out_indices", "qk_head_dim"}


def save(name: str, folder: Path) -> Saved:
    family = FAMILIES[name]
    cls = getattr(transformers, family.cls)
    config = cls.config_class.from_dict(_shrunk(cls.config_class().to_dict(), family.config))
    module, takes = cls(config), inspect.signature(cls.forward).parameters
    samples, keys = {}, {"source": str(folder), **family.keys}
    if "input_ids" in takes:
        samples |= _texts(folder)
    if takes.keys() & {"pixel_values", "input_values", "input_features"}:
        processor = getattr(transformers, family.processor)(**_PROCESSORS[family.processor])
        processor.save_pretrained(folder)
        samples |= _images(processor) if "pixel_values" in takes else _sounds(processor)
    enliven(module, samples, by_name=True)
    module.save_pretrained(folder)
    module.config.use_cache = False
    return Saved(module.get_encoder() if "submodule" in keys else module, samples, keys, by_name=True)


def _shrunk(config: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    if "model_type" in own:
        return own
    small = {key: value for key, value in config.items() if key not in _DERIVED}
    for key, value in small.items():
        if isinstance(value, dict) and "model_type" in value:
            small[key] = _shrunk(value, own.get(key, {}))
        elif key in _FIELDS and (isinstance(value, int | float) or key.endswith("_token_id")):
            small[key] = _FIELDS[key]
    return small | {key: value for key, value in own.items() if not isinstance(small.get(key), dict)}


def _texts(folder: Path) -> dict[str, torch.Tensor]:
    words = ["<s>", "<pad>", "<unk>", "</s>", *(f"w{number}" for number in range(4, _WORDS))]
    model = tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, unk_token="<unk>")
    splitter = tokenizers.Tokenizer(model)
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    splitter.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", _START), ("</s>", _END)]
    )
    special = {"bos_token": "<s>", "pad_token": "<pad>", "unk_token": "<unk>", "eos_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, model_max_length=32, **special
    )
    tokenizer.save_pretrained(folder)
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(words[4:], random.integers(4, 30))) for _ in range(SAMPLES)]
    return dict(tokenizer(texts, padding="max_length", return_tensors="pt"))


def _images(processor: Any) -> dict[str, torch.Tensor]:
    pictures = np.random.default_rng(0).integers(0, 256, (SAMPLES, _PIXELS, _PIXELS, 3), np.uint8)
    return dict(processor(list(pictures), return_tensors="pt"))


def _sounds(extractor: Any) -> dict[str, torch.Tensor]:
    sounds = np.random.default_rng(0).normal(size=(SAMPLES, _RATE)).astype(np.float32)
    return dict(extractor(list(sounds), sampling_rate=_RATE, return_tensors="pt"))
