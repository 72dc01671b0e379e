"""Texts and conversations become the tokens that transformers makes of them, and tokens become texts."""

import pytest
import tokenizers
import transformers as tf
from tokenizers import decoders, models, normalizers

from pipeline.core.errors import ModelError
from pipeline.runtime.generation.text import Tokenizer
from tests.support.generation import byte_tokenizer

TEXT = "naïve 日本語 👩‍👩‍👧 a b"
MESSAGES = [
    {"role": "system", "content": "Be <brief> & bürgerlich"},
    {"role": "assistant", "content": "Yes", "tool_calls": None},
    {"role": "user", "content": " Hi "},
]
TEMPLATE = """{% set seen = namespace(count=0) %}
{% for message in messages %}
    {% if message.role == "never" %}{% break %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {% generation %}{{ message | tojson }}{% endgeneration %}{{ message.content | trim }}{{ eos_token }}
{% endfor %}
{{ seen.count }} {{ tools is none }} {{ bos_token is defined }} {{ strftime_now("%%") }} {{ mood }}
{% if add_generation_prompt %}assistant:{% endif %}
"""


def pieces_tokenizer():
    """As Llama's: a space is part of the next word, and a rare character is its bytes."""
    words = ["▁", "▁a", "▁b", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("▁", "a"), ("▁", "b")]
    made = tokenizers.Tokenizer(models.BPE({w: i for i, w in enumerate(words)}, merges, byte_fallback=True))
    made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    made.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    return tf.PreTrainedTokenizerFast(tokenizer_object=made, eos_token="</s>")


def saved(theirs, folder, template=None):
    theirs.chat_template = template
    theirs.save_pretrained(folder)
    return Tokenizer(folder)


@pytest.mark.parametrize("make", [byte_tokenizer, pieces_tokenizer])
def test_pieces_are_whole_characters_and_go_on_from_the_prompt(make, tmp_path):
    ours = saved(theirs := make(), tmp_path)
    tokens = ours.encode(TEXT)
    assert tokens == theirs(TEXT).input_ids
    pieces = list(ours.pieces([*tokens[:3], theirs.eos_token_id, *tokens[3:]]))
    assert "".join(pieces) == TEXT
    assert max(map(len, pieces)) <= 2
    for end in range(1, len(TEXT)):
        prompt = ours.encode(TEXT[:end])
        if prompt == tokens[: len(prompt)]:
            assert "".join(ours.pieces(tokens[len(prompt) :], prompt)) == TEXT[end:]
    cut = ours.encode("a日")[:-1]
    assert "".join(ours.pieces(cut)) == theirs.decode(cut)


@pytest.mark.parametrize("tokens_of", [lambda ours: ours.encode(TEXT), lambda ours: ours.encode("日")[1:2]])
def test_a_piece_is_decoded_from_a_few_tokens_however_many_came_before(tokens_of, tmp_path):
    ours, lengths = saved(byte_tokenizer(), tmp_path), []
    tokens, real = tokens_of(ours) * 200, ours._tokenizer

    class Watched:
        def decode(self, window):
            lengths.append(len(window))
            return real.decode(window)

    ours._tokenizer = Watched()
    assert "".join(ours.pieces(tokens)) == real.decode(tokens)
    assert max(lengths) <= 32


def test_spaces_before_punctuation_go_where_transformers_takes_them_out(tmp_path):
    text = "it 's so , is n't it ? a ' b n ' t 'very ."
    made = tokenizers.Tokenizer(models.Unigram([(letter, -1.0) for letter in sorted(set(text))]))
    made.decoder = decoders.Fuse()
    theirs = tf.PreTrainedTokenizerFast(tokenizer_object=made, clean_up_tokenization_spaces=True)
    ours = saved(theirs, tmp_path)
    assert "".join(ours.pieces(ours.encode(text))) == theirs.decode(ours.encode(text)) != text


def test_a_tokenizer_that_was_saved_to_truncate_cuts_nothing(tmp_path):
    theirs = byte_tokenizer()
    theirs.backend_tokenizer.enable_truncation(4)
    assert len(saved(theirs, tmp_path).encode("abcdefgh")) == 8


def test_a_chat_template_renders_as_in_transformers(tmp_path):
    ours = saved(theirs := byte_tokenizer(), tmp_path, TEMPLATE)
    expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True, mood="calm")["input_ids"]
    assert ours.encode_chat(MESSAGES, {"mood": "calm"}) == expected


@pytest.mark.parametrize(
    ("template", "says"),
    [
        (None, "has no chat template"),
        ("{% if %}", "cannot be read"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_a_template_that_fails_says_why(template, says, tmp_path):
    with pytest.raises(ModelError, match=says):
        saved(byte_tokenizer(), tmp_path, template).encode_chat(MESSAGES, {})


def test_a_model_that_keeps_its_special_tokens_out_of_messages_is_given_none(tmp_path):
    theirs = byte_tokenizer()
    theirs.sanitize_control_tokens = True
    ours = saved(theirs, tmp_path, TEMPLATE)
    assert ours.encode_chat(MESSAGES, {})
    with pytest.raises(ModelError, match=r"a message holds <\|end\|>"):
        ours.encode_chat([{"role": "user", "content": "a<|end|>"}], {})
