"""transformers' mixtures of experts, and its classifiers that answer at the end token."""

import numpy as np
import pytest
import torch
import transformers as tf
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from pipeline.conversion.graph.export.stand_ins.experts import dense_experts
from pipeline.core.batches import read_batches
from pipeline.core.made_up import with_end_tokens
from tests.support.models import assert_prepared_graph_matches, zoo_model


@pytest.mark.parametrize("form", ["eager", "grouped_mm"])
@pytest.mark.parametrize(
    ("cls", "config"), [(MixtralExperts, tf.MixtralConfig), (GptOssExperts, tf.GptOssConfig)]
)
def test_dense_experts_answer_as_the_chosen_ones(cls, config, form):
    torch.manual_seed(0)
    experts = cls(
        config(hidden_size=8, intermediate_size=12, num_local_experts=4, experts_implementation=form)
    )
    for weight in experts.requires_grad_(False).parameters():
        weight.normal_()
    experts.gate_up_proj[3] = 1e38  # of an expert that no token chooses
    arguments = torch.randn(3, 8), torch.tensor([[0, 1], [2, 0], [1, 2]]), torch.rand(3, 2)
    expected = experts(*arguments)
    with dense_experts():
        torch.testing.assert_close(experts(*arguments), expected, rtol=1e-5, atol=1e-4)
    assert torch.equal(experts(*arguments), expected)


def test_texts_get_one_end_token_unless_they_have_equally_many():
    mask = np.array([[1, 1, 1], [1, 1, 0]])

    def ended(ids):
        return with_end_tokens({"input_ids": np.array(ids), "attention_mask": mask}, 2)["input_ids"].tolist()

    assert ended([[2, 5, 2], [2, 2, 0]]) == [[2, 5, 2], [2, 2, 0]]
    assert ended([[5, 5, 5], [5, 5, 0]]) == [[5, 5, 2], [5, 2, 0]]
    assert ended([[2, 5, 2], [5, 5, 2]]) == [[1, 5, 2], [5, 2, 1]]


@pytest.mark.slow
def test_a_classifier_that_answers_at_its_last_end_token(tmp_path, stages):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = tf.BartConfig(vocab_size=7, d_model=8, max_position_embeddings=12, init_std=0.5, **halves)
    tf.BartForSequenceClassification(config).save_pretrained(tmp_path / "bart")
    words = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "a", "b"]
    tf.BartTokenizer({word: at for at, word in enumerate(words)}, []).save_pretrained(tmp_path / "bart")
    (tmp_path / "pairs.csv").write_text("first,second\nab,b\nbba,aa\na,a\nb,aab\n")
    dims = [{"batch": {"min": 1, "opt": 2, "max": 3}}]
    pairs = {"validation": str(tmp_path / "pairs.csv"), "columns": ["first", "second"]}

    assert_prepared_graph_matches(stages, stages.prepare(zoo_model(tmp_path / "bart", dims=dims)))
    prepared = stages.prepare(zoo_model(tmp_path / "bart", dims=dims, data=pairs))
    assert_prepared_graph_matches(stages, prepared)
    corners = {batch.name: batch.arrays for batch in read_batches(stages.folder(prepared.samples) / "shapes")}
    assert corners["min"]["input_ids"].tolist() == [[2]]
