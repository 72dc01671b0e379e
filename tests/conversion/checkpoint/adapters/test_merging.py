"""The merged model and the reference both compute what the adapter did when it was trained."""

import json

import pytest
import torch
from peft import AdaLoraConfig, IA3Config, LoHaConfig, LoKrConfig, LoraConfig
from safetensors.torch import load_file, save_file

from pipeline.conversion.checkpoint.adapters.loading import load_transformer
from pipeline.conversion.checkpoint.loading import load_network
from pipeline.conversion.checkpoint.source import Source
from pipeline.conversion.checkpoint.steps import open_checkpoint
from pipeline.core.errors import ModelError
from tests.support.adapters import WORDS, edit_settings, save_adapter, save_base, save_tokenizer
from tests.support.models import signature_of, zoo_model

CLASSIFIER, DECODER = "AutoModelForSequenceClassification", "AutoModelForCausalLM"
LAYERS, MORE = ["q_proj", "v_proj"], len(WORDS) + 3


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    save_base(folder / "masked")
    save_base(folder / "plain", "BertModel")
    save_base(folder / "tagger", "BertForTokenClassification")
    save_base(folder / "sentiment", "BertForSequenceClassification", id2label={0: "bad", 1: "good"})
    save_base(folder / "llama", "LlamaForCausalLM", tie_word_embeddings=True)
    save_base(folder / "gpt2", "GPT2LMHeadModel", bos_token_id=1, eos_token_id=1)
    save_base(folder / "t5", "T5ForConditionalGeneration", d_ff=32, decoder_start_token_id=0)
    return folder


@pytest.fixture
def opened(stages, tmp_path):
    def folder(base=None, **keys):
        model = zoo_model(tmp_path / "adapter", base=base and str(base), **keys)
        return stages.folder(stages.recipe(open_checkpoint, model).source)

    return folder


def lora(task=None, targets=None, **options):
    return LoraConfig(r=2, task_type=task, target_modules=targets, **options)


def causal(targets=LAYERS, **options):
    return lora("CAUSAL_LM", targets, **options)


# The base, the class that was trained, the adapter, and how the class was loaded.
CASES = {
    "dora": ("llama", DECODER, causal(use_dora=True), {}),
    "rslora and patterns": (
        "llama",
        DECODER,
        causal(use_rslora=True, rank_pattern={"v_proj": 4}, alpha_pattern={"q_proj": 3}),
        {},
    ),
    "pissa": ("llama", DECODER, causal(init_lora_weights="pissa"), {}),
    "transposed layers": ("gpt2", DECODER, causal(["c_attn"], fan_in_fan_out=True, bias="all"), {}),
    "tied embedding": ("llama", DECODER, causal(["embed_tokens"]), {}),
    "tied head": ("llama", DECODER, causal(["lm_head"]), {}),
    "kept tied": ("llama", DECODER, causal(modules_to_save=["embed_tokens"], ensure_weight_tying=True), {}),
    "resized": ("llama", DECODER, causal(), {"rows": MORE}),
    "resized and adapted": ("llama", DECODER, causal(["embed_tokens", "lm_head"]), {"rows": MORE}),
    "resized and saved": (
        "llama",
        DECODER,
        causal(modules_to_save=["embed_tokens", "lm_head"]),
        {"rows": MORE},
    ),
    "new tokens": ("llama", DECODER, causal(trainable_token_indices=[MORE - 1]), {"rows": MORE}),
    "new head": ("plain", CLASSIFIER, lora("SEQ_CLS"), {"num_labels": 5}),
    "other labels": (
        "sentiment",
        CLASSIFIER,
        lora("SEQ_CLS"),
        {"num_labels": 1, "ignore_mismatched_sizes": True},
    ),
    "decoder as classifier": ("llama", CLASSIFIER, lora("SEQ_CLS"), {"num_labels": 3, "pad_token_id": 0}),
    "tagger": ("masked", "AutoModelForTokenClassification", lora("TOKEN_CLS"), {"num_labels": 4}),
    "answers": ("masked", "AutoModelForQuestionAnswering", lora("QUESTION_ANS"), {}),
    "features": ("masked", "AutoModel", lora("FEATURE_EXTRACTION"), {}),
    "no task": ("plain", CLASSIFIER, lora(modules_to_save=["classifier"]), {"num_labels": 3}),
    "encoder-decoder": ("t5", "AutoModelForSeq2SeqLM", lora("SEQ_2_SEQ_LM", modules_to_save=["lm_head"]), {}),
    "ia3": ("llama", DECODER, IA3Config(task_type="CAUSAL_LM"), {}),
    "loha": ("llama", DECODER, LoHaConfig(r=2, target_modules=LAYERS), {}),
    "lokr": ("llama", DECODER, LoKrConfig(r=2, target_modules=LAYERS), {}),
    "adalora": (
        "llama",
        DECODER,
        AdaLoraConfig(init_r=2, target_r=1, total_step=9, target_modules=LAYERS),
        {},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_merged_and_unmerged_it_computes_what_was_trained(case, bases, opened, tmp_path):
    base, auto, config, loading = CASES[case]
    trained = save_adapter(tmp_path / "adapter", bases / base, auto, config, **loading)
    tokens = torch.tensor([[2, 3, loading.get("rows", len(WORDS)) - 1, 4], [5, 6, 7, 0]])
    inputs = {"input_ids": tokens, "attention_mask": (tokens > 0).long()}
    inputs |= {"decoder_input_ids": tokens} if base == "t5" else {}

    folder = opened(bases / base)

    for is_merged in (True, False):
        module = load_transformer(Source(folder, is_merged=is_merged))[0].eval()
        assert type(module) is type(trained.get_base_model())
        assert any(hasattr(layer, "base_layer") for layer in module.modules()) != is_merged
        torch.testing.assert_close(module(**inputs)[0], trained(**inputs)[0], rtol=1e-4, atol=1e-4)
        if is_merged and base == "llama" and auto == DECODER:
            is_tied = module.lm_head.weight is module.model.embed_tokens.weight
            assert is_tied != case.startswith(("tied", "resized and"))


def test_labels_are_the_adapters_or_else_those_of_a_base_with_the_same_head(bases, opened, tmp_path):
    def labels():
        return list(
            json.loads((opened(bases / "sentiment") / "config.json").read_text())["id2label"].values()
        )

    save_adapter(tmp_path / "adapter", bases / "sentiment", CLASSIFIER, lora("SEQ_CLS"))
    assert labels() == ["bad", "good"]
    (tmp_path / "adapter/config.json").write_text('{"id2label": {"1": "spam", "0": "ham"}}')
    assert labels() == ["ham", "spam"]
    (tmp_path / "adapter/config.json").write_text('{"id2label": {"0": "ham"}}')
    with pytest.raises(ModelError, match="does not name the 2 labels"):
        labels()


def test_the_adapters_tokenizer_replaces_all_of_the_bases(opened, tmp_path):
    base = save_base(tmp_path / "base")
    (base / "vocab.txt").write_text("\n".join(WORDS))
    (base / "chat_template.jinja").write_text("{{ messages }}")
    save_adapter(tmp_path / "adapter", base, "AutoModelForMaskedLM")
    save_tokenizer(tmp_path / "adapter", WORDS[::-1])

    folder = opened(base)

    assert (folder / "tokenizer.json").read_text() == (tmp_path / "adapter/tokenizer.json").read_text()
    assert not (folder / "vocab.txt").exists()
    assert not (folder / "chat_template.jinja").exists()

    save_tokenizer(tmp_path / "adapter", [*WORDS, "new"])
    with pytest.raises(ModelError, match="has 29 tokens, and the embedding only 28 rows"):
        opened(base)
    (tmp_path / "adapter/tokenizer_config.json").write_text(json.dumps({"vocab": str(base / "vocab.txt")}))
    with pytest.raises(ModelError, match="names a path as its vocab"):
        opened(base)


@pytest.mark.parametrize(("auto", "task"), [("AutoModel", "FEATURE_EXTRACTION"), (CLASSIFIER, "SEQ_CLS")])
def test_a_sentence_embedder_keeps_its_pooling_unless_it_gets_a_head(auto, task, opened, tmp_path):
    base = save_base(tmp_path / "base", "BertModel")
    (base / "1_Pooling").mkdir()
    (base / "1_Pooling/config.json").write_text('{"pooling_mode": "mean"}')
    steps = {"Transformer": "", "Pooling": "1_Pooling"}
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in steps.items()]
    (base / "modules.json").write_text(json.dumps(modules))
    save_adapter(tmp_path / "adapter", base, auto, lora(task))

    network = load_network(Source(opened(base)), signature_of(input_ids=("int64", 1, 2)))

    outputs = network.run({"input_ids": torch.tensor([[2, 3]]).numpy()})
    assert list(outputs) == ["logits" if task == "SEQ_CLS" else "sentence_embedding"]


QUERY = "base_model.model.bert.encoder.layer.0.attention.self.query.lora_B.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda state: state.update({QUERY.replace(".0.", ".7."): torch.ones(16, 2)}),
            "not in the model: .*7",
        ),
        (lambda state: state.pop(QUERY), r"missing from it: bert.*query\.lora_B\.weight"),
        (lambda state: state.pop("base_model.model.classifier.bias"), "missing from it: classifier.bias"),
        (lambda state: state.update({QUERY: torch.ones(16, 3)}), "size mismatch .*query"),
        (lambda state: state[QUERY].fill_(torch.inf), "NaN or infinity in .*query"),
    ],
)
def test_every_weight_is_accounted_for(change, message, bases, opened, tmp_path):
    save_adapter(tmp_path / "adapter", bases / "plain", CLASSIFIER, lora("SEQ_CLS"))
    state = load_file(file := tmp_path / "adapter/adapter_model.safetensors")
    state = {name: tensor.clone() for name, tensor in state.items()}
    change(state)
    save_file(state, file)

    with pytest.raises(ModelError, match=message):
        opened(bases / "plain")


@pytest.mark.parametrize(
    ("base", "saves_head", "absent"),
    [
        ("plain", False, "classifier.weight"),
        ("tagger", False, "classifier.weight"),
        ("masked", True, "pooler"),
    ],
)
def test_a_head_that_no_file_holds_is_never_random(base, saves_head, absent, bases, opened, tmp_path):
    save_adapter(tmp_path / "adapter", bases / base, CLASSIFIER, lora("SEQ_CLS" if saves_head else None))
    edit_settings(tmp_path / "adapter", task_type="SEQ_CLS")

    with pytest.raises(ModelError, match=f"Neither .* holds all of .*{absent}"):
        opened(bases / base)


def test_new_rows_that_were_not_saved_are_never_random(bases, opened, tmp_path):
    config = causal(modules_to_save=["embed_tokens"])
    trained = save_adapter(tmp_path / "adapter", bases / "llama", DECODER, config, rows=MORE)
    trained.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)

    with pytest.raises(ModelError, match=r"Neither .* holds all of lm_head\.weight"):
        opened(bases / "llama")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "adds learned tokens to each input and cannot be merged"),
        ({"peft_type": "PROMPT_TUNING"}, "cannot be merged"),
        ({"peft_type": "XLORA"}, "only LORA, .* are merged"),
        ({"alora_invocation_tokens": [3]}, "sets alora_invocation_tokens"),
        ({"init_lora_weights": "pissa_niter_4"}, "cannot be repeated"),
        ({"task_type": "DANCING"}, "none of SEQ_CLS"),
        ({"revision": 3}, r"Expected `str \| null`, got `int` - at `\$.revision`"),
        ({"use_rslora": "false"}, r"Expected `bool \| null`, got `str` - at `\$.use_rslora`"),
        ({"use_next_years_trick": True}, "use_next_years_trick, which peft .* does not know"),
        ({"target_modules": ["nothing"]}, "peft cannot apply .* to BertModel"),
        ({"auto_mapping": {"base_model_class": "pipeline"}}, "not a model of transformers"),
    ],
)
def test_settings_that_cannot_be_merged_are_refused(settings, message, bases, opened, tmp_path):
    save_adapter(tmp_path / "adapter", bases / "plain")
    edit_settings(tmp_path / "adapter", **settings)

    with pytest.raises(ModelError, match=message):
        opened(bases / "plain")


def test_no_module_that_the_settings_name_is_imported(bases, opened, tmp_path, monkeypatch):
    save_adapter(tmp_path / "adapter", bases / "plain")
    (tmp_path / "named.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    mapping = {"base_model_class": "BertModel", "parent_library": "named"}
    edit_settings(tmp_path / "adapter", megatron_config={"a": 1}, megatron_core="named", auto_mapping=mapping)

    assert load_transformer(Source(opened(bases / "plain")))[1] == {}


def test_a_pickled_adapter_may_hold_only_tensors(bases, opened, tmp_path):
    save_adapter(tmp_path / "adapter", bases / "plain")
    state = load_file(file := tmp_path / "adapter/adapter_model.safetensors")
    torch.save(state, file.with_suffix(".bin"))
    file.unlink()
    assert load_transformer(Source(opened(bases / "plain")))[1] == {}

    torch.save(state | {"hook": print}, file.with_suffix(".bin"))
    with pytest.raises(ModelError, match="could run any code"):
        opened(bases / "plain")


@pytest.mark.parametrize("name", ["{base}", "../base", "~/base", "s3://bucket/base", "a/b/../../c", None])
def test_only_the_zoo_may_name_a_path_outside_the_adapter(name, opened, stages, tmp_path):
    base = save_base(tmp_path / "base", "BertModel")
    save_adapter(tmp_path / "adapter", base)
    edit_settings(tmp_path / "adapter", base_model_name_or_path=name and name.format(base=base))

    with pytest.raises(ModelError, match="Set `base:`"):
        opened()
    assert [stage.location for stage in stages.ran if stage.name == "fetch"] == [str(tmp_path / "adapter")]


def test_a_base_inside_the_adapters_folder_is_found(opened, tmp_path):
    save_adapter(tmp_path / "adapter", save_base(tmp_path / "adapter/base", "BertModel"))
    edit_settings(tmp_path / "adapter", base_model_name_or_path="./base")

    assert load_transformer(Source(opened()))[1] == {}


@pytest.mark.parametrize("trust", ["trust_remote_code", "trust_pickle"])
def test_an_adapter_does_not_choose_whose_code_is_trusted(trust, bases, opened, tmp_path):
    save_adapter(tmp_path / "adapter", bases / "plain")
    edit_settings(tmp_path / "adapter", base_model_name_or_path="org/net")

    with pytest.raises(ModelError, match=r"chooses its base, org/net.*Set `base:`"):
        opened(**{trust: True})


def test_an_adapter_and_a_whole_model_are_not_taken_for_each_other(bases, opened, tmp_path):
    save_base(tmp_path / "adapter", "BertModel")
    with pytest.raises(ModelError, match=r"has no adapter_config\.json"):
        opened(bases / "plain")

    save_adapter(tmp_path / "adapter", bases / "plain")
    with pytest.raises(ModelError, match="both an adapter and a whole model"):
        opened()
