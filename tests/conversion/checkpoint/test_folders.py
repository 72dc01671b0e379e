"""timm, transformers and sentence-transformers folders, as their own libraries write them."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers as tf
from PIL import Image
from safetensors.torch import load_file, save_file

from pipeline.conversion.checkpoint.describing import describe
from pipeline.conversion.checkpoint.description import Overrides
from pipeline.conversion.checkpoint.kinds import Kind, kind_of
from pipeline.conversion.checkpoint.loading import load_network
from pipeline.conversion.checkpoint.source import Loading, Source
from pipeline.conversion.checkpoint.weights.drawing import without_drawing_weights
from pipeline.core.batches import read_batches
from pipeline.core.errors import ModelError
from pipeline.core.made_up import made_up_inputs
from pipeline.core.signature import DimRange
from pipeline.zoo.schema import Input, Preprocess
from tests.support.models import assert_prepared_graph_matches, assert_same_weights, zoo_model
from tests.support.samples import Sampled

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat"]
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
SMALL_DIMS = {"batch": {"min": 1, "opt": 2, "max": 3}}


def save_bert(folder, cls=tf.BertForSequenceClassification, shard="1GB", **config):
    module = cls(tf.BertConfig(**TINY | {"vocab_size": len(WORDS), "max_position_embeddings": 24} | config))
    module.save_pretrained(folder, max_shard_size=shard)
    tf.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)
    return module.eval()


def write_json(file, value):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(value))


def edit_config(folder, **changes):
    write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | changes)


@pytest.fixture
def opened(tmp_path_factory):
    def open_folder(folder, overrides=None, **loading):
        source, assets = Source(folder, loading=Loading(**loading)), tmp_path_factory.mktemp("assets")
        signature = describe(source, overrides or Overrides(), assets)
        return signature, load_network(source, signature), assets

    return open_folder


def shapes(signature):
    return {spec.name: spec.shape for spec in signature.inputs}


def test_a_timm_folder(tmp_path, opened):
    module = timm.create_model("test_resnet", num_classes=3, in_chans=3)
    config = {"label_names": ["a", "b", "c"]}
    timm.models.save_for_hf(module, tmp_path, model_config=config, safe_serialization="both")
    signature, network, assets = opened(tmp_path)
    assert_same_weights(network.model, module)
    assert shapes(signature) == {"pixel_values": ("batch", 3, 160, 160)}
    assert list(network.run(made_up_inputs(signature, {"batch": 1}))) == ["logits"]
    assert json.loads((assets / "labels.json").read_text()) == ["a", "b", "c"]
    preprocess = json.loads((assets / "preprocess/preprocess.json").read_text())
    resize, crop, *_, normalize = timm.data.create_transform(
        **timm.data.resolve_model_data_config(module)
    ).transforms
    assert (preprocess["resize"], tuple(preprocess["size"])) == (resize.size, crop.size)
    np.testing.assert_allclose(preprocess["std"], normalize.std)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize(("size", "crop_pct"), [((32, 32), 0.875), ((24, 41), 0.95), ((32, 32), 1.15)])
def test_images_are_prepared_as_timm_prepares_them(tmp_path, crop_mode, size, crop_pct):
    config = {"input_size": (3, *size), "crop_mode": crop_mode, "crop_pct": crop_pct}
    config |= {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4)}
    write_json(tmp_path / "m/config.json", {"architecture": "test_resnet", "pretrained_cfg": config})
    signature = describe(Source(tmp_path / "m"), Overrides(), tmp_path / "assets")
    preprocess = json.loads((tmp_path / "assets/preprocess/preprocess.json").read_text())
    (tmp_path / "d").mkdir()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config))
    expected = []
    for number, shape in enumerate([(50, 50), (37, 90), (91, 40), (9, 14), (63, 64)]):
        image = Image.fromarray(np.random.default_rng(number).integers(0, 256, (*shape, 3), np.uint8))
        image.save(tmp_path / f"d/{number}.png")
        expected.append(transform(image))
    rows = Sampled(tmp_path, signature, tmp_path / "d", preprocess).rows("pixel_values")
    np.testing.assert_allclose(rows, torch.stack(expected), atol=1e-6)


@pytest.mark.slow
def test_fine_tunes_of_a_sharded_classifier_share_one_export(stages, tmp_path):
    save_bert(tmp_path / "one", shard="1KB", id2label={0: "bad", 1: "good"})
    prepared = stages.prepare(zoo_model(tmp_path / "one", dims=SMALL_DIMS))
    assert_prepared_graph_matches(stages, prepared)
    assert prepared.reference.info.logits == ["logits"]
    assets = stages.folder(prepared.described) / "assets"
    assert json.loads((assets / "labels.json").read_text()) == ["bad", "good"]
    assert tf.AutoTokenizer.from_pretrained(assets / "preprocess")("a cat")["input_ids"] == [2, 5, 6, 3]
    assert not any(str(tmp_path) in file.read_text() for file in assets.rglob("*.json"))

    stages.ran.clear()
    save_bert(tmp_path / "two", id2label={0: "spam", 1: "ham"})
    edit_config(tmp_path / "two", _name_or_path="runs/7", transformers_version="4.40.0")
    other = stages.prepare(zoo_model(tmp_path / "two", dims=SMALL_DIMS))
    assert sorted(s.name for s in stages.ran) == ["bind", "describe", "fetch", "reference", "rewrite"]
    assert other.rewritten.artifact.digest != prepared.rewritten.artifact.digest
    assert_prepared_graph_matches(stages, other)


def test_a_text_folder_gives_its_inputs_and_loads_an_older_checkpoint(tmp_path, opened):
    module = save_bert(tmp_path).half()
    (tmp_path / "model.safetensors").unlink()
    old = {k.replace("LayerNorm.weight", "LayerNorm.gamma"): v for k, v in module.state_dict().items()}
    torch.save(old | {"bert.embeddings.position_ids": torch.arange(24)[None]}, tmp_path / "pytorch_model.bin")
    signature, network, _ = opened(tmp_path)
    assert list(shapes(signature)) == ["input_ids", "attention_mask", "token_type_ids"]
    assert signature.profiles[0]["sequence"] == DimRange(1, 24, 24)
    assert_same_weights(network.model, module.float())


@pytest.mark.parametrize(
    ("saved", "changes", "message"),
    [
        (
            {"cls": tf.BertModel},
            {"architectures": ["BertForTokenClassification"]},
            r"missing from it: classifier",
        ),
        ({"num_hidden_layers": 2}, {"num_hidden_layers": 1}, r"not in the model: bert\.encoder\.layer\.1"),
        ({}, {"architectures": ["BertModel"]}, r"not in the model: classifier"),
        ({}, {"intermediate_size": 6}, r"is \[8\] in the checkpoint and \[6\] in the model"),
        ({}, {"architectures": ["pipeline"]}, "not a model of transformers"),
        ({}, {"num_attention_heads": 3}, r"config\.json: "),
        ({}, {"model_type": "unheard-of"}, "transformers cannot use"),
        ({}, {"quantization_config": {"quant_method": "gptq"}}, "quantization library"),
    ],
)
def test_a_config_that_does_not_fit_its_weights_is_refused(tmp_path, opened, saved, changes, message):
    save_bert(tmp_path, **saved)
    edit_config(tmp_path, **changes)
    with pytest.raises(ModelError, match=message):
        opened(tmp_path)


def test_only_the_weights_beside_the_config_count(tmp_path, opened):
    module = save_bert(tmp_path)
    save_bert(tmp_path / "checkpoint-500")
    for name in ("model.onnx", "openvino_model.bin"):
        (tmp_path / name).write_bytes(b"x")
    assert_same_weights(opened(tmp_path)[1].model, module)
    for name in ("model.safetensors", "openvino_model.bin"):
        (tmp_path / name).unlink()
    assert kind_of(Source(tmp_path)) is Kind.ONNX
    (tmp_path / "model.onnx").unlink()
    with pytest.raises(ModelError, match="has no checkpoint"):
        opened(tmp_path)


def test_a_cut_off_tokenizer_is_named(tmp_path, opened):
    save_bert(tmp_path)
    (tmp_path / "tokenizer.json").write_text('{"version"')
    with pytest.raises(ModelError, match=r"tokenizer\.json is cut off"):
        opened(tmp_path)


@pytest.mark.slow
def test_a_missing_pooler_matters_only_to_the_output_that_needs_it(stages, tmp_path):
    save_bert(tmp_path / "m", tf.BertModel, num_hidden_layers=0)
    state = load_file(tmp_path / "m/model.safetensors")
    save_file({k: v.clone() for k, v in state.items() if "pooler" not in k}, tmp_path / "m/model.safetensors")
    with pytest.raises(ModelError, match=r"depend on pooler\.dense\.bias, pooler\.dense\.weight"):
        stages.prepare(zoo_model(tmp_path / "m", dims=SMALL_DIMS))
    prepared = stages.prepare(zoo_model(tmp_path / "m", dims=SMALL_DIMS, outputs=[0]))
    assert_prepared_graph_matches(stages, prepared)


def test_remote_code_runs_only_on_request(tmp_path, opened, monkeypatch):
    monkeypatch.setattr(tf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = tmp_path / "m"
    save_bert(folder, tf.BertModel)
    code = f"import pathlib, transformers\npathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
    (folder / "custom.py").write_text(code + "class BertModel(transformers.BertModel): pass")
    edit_config(folder, auto_map={"AutoModel": "custom.BertModel"})
    with pytest.raises(ModelError, match="trust_remote_code: true"):
        opened(folder)
    assert not (tmp_path / "ran").exists()
    assert type(opened(folder, trust_remote_code=True)[1].model).__module__.endswith("custom")


def save_sentence_model(folder, pooling, *more):
    module = save_bert(folder, tf.BertForMaskedLM).bert
    kinds = ["Transformer", "Pooling", *more]
    steps = [
        {"path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", steps)
    write_json(folder / "1_Pooling/config.json", pooling)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 12})
    return module


def embed_padded(network, module):
    """The network's embedding of three tokens and some padding, and the module's vectors for those three."""
    ids = np.array([[2, 6, 3, 0, 0]])
    padded = {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64), "token_type_ids": 0 * ids}
    return network.run(padded)["sentence_embedding"][0], module(torch.tensor(ids[:, :3]))[0][0].detach()


POOLINGS = {
    "cls_token": lambda tokens: tokens[0],
    "max_tokens": lambda tokens: tokens.amax(0),
    "mean_tokens": lambda tokens: tokens.mean(0),
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(0) / 3**0.5,
    "weightedmean_tokens": lambda tokens: torch.tensor([1.0, 2, 3]) @ tokens / 6,
    "lasttoken": lambda tokens: tokens[-1],
}


def test_every_pooling_ignores_padding(tmp_path, opened):
    module = save_sentence_model(tmp_path, {f"pooling_mode_{mode}": True for mode in POOLINGS})
    signature, network, _ = opened(tmp_path)
    assert signature.profiles[0]["sequence"].max == 12
    embedding, tokens = embed_padded(network, module)
    np.testing.assert_allclose(embedding, torch.cat([pool(tokens) for pool in POOLINGS.values()]), atol=1e-5)


@pytest.mark.parametrize(("include_prompt", "first_pooled"), [(True, 0), (False, 3)])
def test_a_default_prompt_goes_before_each_text(stages, tmp_path, include_prompt, first_pooled):
    pooling = {"pooling_mode": ["mean", "cls"], "include_prompt": include_prompt}
    module = save_sentence_model(tmp_path / "m", pooling)
    prompts = {"prompts": {"query": "a a ", "document": ""}, "default_prompt_name": "query"}
    write_json(tmp_path / "m/config_sentence_transformers.json", prompts)
    (tmp_path / "d.txt").write_text("cat")
    data = {"validation": str(tmp_path / "d.txt")}
    prepared = stages.prepare(zoo_model(tmp_path / "m", dims=SMALL_DIMS, data=data))
    assert_prepared_graph_matches(stages, prepared)
    settings = stages.folder(prepared.described) / "assets/preprocess/preprocess.json"
    assert json.loads(settings.read_text())["prompt"] == "a a "
    (given,), (output,) = (
        read_batches(stages.folder(result) / "validation")
        for result in (prepared.samples, prepared.reference)
    )
    assert given.arrays["input_ids"].tolist() == [[2, 5, 5, 6, 3]]
    tokens = module(torch.tensor([[2, 5, 5, 6, 3]]))[0][0, first_pooled:].detach()
    expected = torch.cat([tokens.mean(0), tokens[0]])
    np.testing.assert_allclose(output.arrays["sentence_embedding"][0], expected, atol=1e-5)


def test_a_pooling_that_skips_an_unknown_prompt_is_refused(tmp_path, opened):
    save_sentence_model(tmp_path, {"pooling_mode": "mean", "include_prompt": False})
    with pytest.raises(ModelError, match="has no default prompt"):
        opened(tmp_path)


def test_a_decoder_needs_the_encoders_output(stages, tmp_path):
    config = tf.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    tf.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "m")
    inputs = {"input_ids": {"dtype": "int64", "shape": [1, 3]}}
    with pytest.raises(ModelError, match=r"nothing reaches decoder\.block\.0\.layer\.1\.EncDecAttention"):
        stages.prepare(zoo_model(tmp_path / "m", submodule="decoder", inputs=inputs))
    inputs["encoder_hidden_states"] = {"shape": [1, 5, 8]}
    prepared = stages.prepare(zoo_model(tmp_path / "m", submodule="decoder", inputs=inputs))
    assert_prepared_graph_matches(stages, prepared)
    assert prepared.exported.info.warnings == []
    both = dict.fromkeys(("input_ids", "decoder_input_ids"), Input(**inputs["input_ids"]))
    whole = describe(Source(tmp_path / "m"), Overrides(both), tmp_path / "assets")
    assert [spec.value_range for spec in whole.inputs] == [(0, 8), (0, 8)]


def test_dense_layers_and_normalization_follow_the_pooling(tmp_path, opened):
    module = save_sentence_model(tmp_path, {"pooling_mode": "mean"}, "Dense", "Normalize")
    dense = {"in_features": 8, "out_features": 3, "bias": False}
    write_json(
        tmp_path / "2_Dense/config.json", dense | {"activation_function": "torch.nn.modules.activation.Tanh"}
    )
    weight = torch.randn(3, 8)
    save_file({"linear.weight": weight}, tmp_path / "2_Dense/model.safetensors")
    embedding, tokens = embed_padded(opened(tmp_path)[1], module)
    expected = torch.tanh(weight @ tokens.mean(0))
    np.testing.assert_allclose(embedding, expected / expected.norm(), atol=1e-5)
    (tmp_path / "2_Dense/model.safetensors").unlink()
    with pytest.raises(ModelError, match="2_Dense"):
        opened(tmp_path)


def test_an_unknown_sentence_step_is_refused(tmp_path, opened):
    save_sentence_model(tmp_path, {"pooling_mode": "mean"}, "LSTM")
    with pytest.raises(ModelError, match="lists Transformer, Pooling, LSTM"):
        opened(tmp_path)


def test_an_image_processor_that_keeps_the_aspect_ratio_gets_one_size(tmp_path, opened):
    tf.Dinov2Model(tf.Dinov2Config(**TINY, image_size=28)).save_pretrained(tmp_path)
    tf.BitImageProcessor(size={"shortest_edge": 28}, do_center_crop=False).save_pretrained(tmp_path)
    for overrides, size in [
        (None, (28, 28)),
        (Overrides(preprocess=Preprocess(image_size=(14, 42))), (14, 42)),
    ]:
        signature, _, assets = opened(tmp_path, overrides)
        assert shapes(signature) == {"pixel_values": ("batch", 3, *size)}
        processor = tf.AutoImageProcessor.from_pretrained(assets / "preprocess")
        assert processor(np.zeros((50, 90, 3), np.uint8))["pixel_values"][0].shape == (3, *size)


def test_an_encoder_is_taken_by_submodule(tmp_path, opened):
    sizes = {
        f"{side}_{key}": 1
        for side in ("encoder", "decoder")
        for key in ("layers", "attention_heads", "ffn_dim")
    }
    module = tf.WhisperForConditionalGeneration(tf.WhisperConfig(d_model=4, **sizes))
    module.save_pretrained(tmp_path)
    tf.WhisperFeatureExtractor().save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="submodule: encoder"):
        opened(tmp_path)
    signature, network, _ = opened(tmp_path, submodule="encoder")
    assert shapes(signature) == {"input_features": ("batch", 80, 3000)}
    assert_same_weights(network.model, module.model.encoder)


def test_raw_audio_has_a_dynamic_length(tmp_path, opened):
    convolutions = {
        "conv_dim": [4],
        "conv_stride": [99],
        "conv_kernel": [99],
        "num_conv_pos_embedding_groups": 1,
    }
    module = tf.Wav2Vec2ForCTC(tf.Wav2Vec2Config(**TINY, **convolutions))
    module.save_pretrained(tmp_path)
    tf.Wav2Vec2FeatureExtractor(return_attention_mask=True).save_pretrained(tmp_path)
    signature, network, _ = opened(tmp_path)
    assert shapes(signature) == {"input_values": ("batch", "samples"), "attention_mask": ("batch", "samples")}
    assert signature.profiles[0]["samples"] == DimRange(8000, 80000, 240000)
    assert_same_weights(network.model, module)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_efficientnet", "test_nfnet"])
def test_a_module_built_without_random_weights_is_the_same_once_loaded(name):
    usual, x = timm.create_model(name).eval(), torch.rand(1, 3, 160, 160)
    with without_drawing_weights():
        quick = timm.create_model(name).eval()
    assert not next(weight for weight in quick.parameters() if weight.ndim == 4).any()
    quick.load_state_dict(usual.state_dict())
    assert torch.equal(quick(x), usual(x))


def test_each_part_of_a_model_gets_an_attention_that_it_has(tmp_path, opened):
    backbone = tf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    tf.DetrModel(tf.DetrConfig(backbone_config=backbone, d_model=16, **sizes)).save_pretrained(tmp_path)
    edit_config(tmp_path, attn_implementation="flash_attention_2")
    inputs = {"pixel_values": Input(shape=("batch", 3, 32, 32))}
    signature, network, _ = opened(tmp_path, Overrides(inputs))
    assert network.run(made_up_inputs(signature, {"batch": 1}))["last_hidden_state"].shape == (1, 100, 16)


@pytest.mark.parametrize("key", ["vocab", "vocab_file"])
def test_a_tokenizer_may_not_take_its_vocabulary_from_elsewhere(tmp_path, key):
    def describe_with(path, assets):
        write_json(folder / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer", key: str(path)})
        return describe(Source(folder), Overrides(), tmp_path / assets)

    save_bert(folder := tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    (tmp_path / "private.txt").write_text("\n".join([*WORDS[:5], "private"]))
    with pytest.raises(ModelError, match=f"tokenizer_config.json names a path as its {key}"):
        describe_with(tmp_path / "private.txt", "refused")
    if key == "vocab_file":
        assert describe_with("/of/another/machine/vocab.txt", "taken").inputs
