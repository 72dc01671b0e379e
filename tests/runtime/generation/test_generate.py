"""`load(release).generate`, as a user calls it."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import pipeline
from pipeline.core.layout import release_path
from pipeline.core.tasks import Decoding, EncodeAndGenerate, Generate
from pipeline.core.tolerance import Limits
from pipeline.runtime.generation.search import generate_tokens
from pipeline.runtime.generation.sequences import Sequences
from pipeline.runtime.judging.figures import Metrics
from pipeline.runtime.manifest import FileDigest, GraphRecord, Manifest, Provenance
from pipeline.store.artifact import file_sha256
from pipeline.zoo.schema import DEFAULT_TOLERANCES
from tests.support.generation import byte_tokenizer
from tests.support.toy_generators import CONTEXT, on_the_cpu, toy_decoder, toy_encoder_decoder

TOKENIZER = byte_tokenizer()
RULES = Decoding(no_repeat_ngram_size=1, suppressed_tokens=(0,), start_tokens=(1, 2))
TEXTS = ["Hello", "Howdy", "Salut", "Hallo", "Ciao!"]  # of one length, since the toys have no mask


def release(folder, graphs, task):
    TOKENIZER.save_pretrained(folder / "assets/preprocess")
    for name, (model, _) in graphs.items():
        onnx.save(model, folder / release_path(name, "model.onnx"))
    files = [file for file in folder.rglob("*") if file.is_file()]
    manifest = Manifest(
        model="toy",
        target="cpu",
        precision="fp32",
        backend="onnxruntime",
        status="validated",
        run_id="0",
        files={str(f.relative_to(folder)): FileDigest(file_sha256(f), f.stat().st_size) for f in files},
        source=Provenance("", {}),
        tolerance=Limits(**DEFAULT_TOLERANCES["fp32"]),
        task=task,
        graphs={
            name: GraphRecord(
                built_for={}, signature=signature, metrics=Metrics(samples=0, outputs={}, shapes={})
            )
            for name, (_, signature) in graphs.items()
        },
    )
    (folder / "manifest.json").write_bytes(manifest.to_bytes())
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return release(tmp_path_factory.mktemp("decoder"), toy_decoder(), Generate(RULES))


@pytest.fixture
def model(folder):
    with pipeline.load(folder, threads=1) as loaded:
        yield loaded


def alone(tokens, count=8):
    return generate_tokens(on_the_cpu(toy_decoder()), RULES, [tokens], count)[0]


@pytest.mark.filterwarnings("ignore:.*context:RuntimeWarning")
def test_predict_generates(model):
    expected = model.generate(TEXTS[:2])
    for given in (TEXTS[:2], iter(TEXTS[:2]), np.array(TEXTS[:2]), np.array(TEXTS[:2], object)):
        assert model.predict(given) == expected
    assert model.predict(TEXTS[0]) == expected[0] and model.predict([]) == []


def test_more_prompts_than_a_batch_takes_are_each_answered_in_their_place(model):
    expected = [alone(TOKENIZER(text).input_ids) for text in TEXTS]
    assert len(set(map(tuple, expected))) == len(TEXTS)
    assert model.generate_ids(TEXTS, max_new_tokens=8) == expected
    assert model.generate(TEXTS, max_new_tokens=8) == TOKENIZER.batch_decode(expected)
    assert model.generate(TEXTS[0], max_new_tokens=8) == TOKENIZER.decode(expected[0])
    assert model.generate_ids(TOKENIZER(TEXTS[1]).input_ids, max_new_tokens=8) == expected[1]
    assert "".join(model.stream(TEXTS[2], max_new_tokens=8)) == TOKENIZER.decode(expected[2])
    assert model.generate([], max_new_tokens=8) == []


def test_messages_go_through_the_chat_template(model):
    chats = [[{"role": "user", "content": text}] for text in TEXTS[:2]]
    expected = list(map(alone, TOKENIZER.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]))
    assert model.generate_ids(chats, max_new_tokens=8) == expected
    assert model.generate_ids(chats[0], max_new_tokens=8) == expected[0]


def test_a_seed_repeats_its_draws_and_each_prompt_has_its_own(model):
    def drawn(**options):
        return model.generate_ids(["Hello"] * 5, max_new_tokens=8, **options)

    first = drawn(temperature=20, seed=1)
    assert first == drawn(temperature=20, seed=1) != drawn(temperature=20, seed=2)
    assert len(set(map(tuple, first))) == 5
    assert drawn(top_k=1) == drawn(temperature=0) == drawn()


def test_threads_share_a_release(model):
    expected = model.generate(TEXTS, max_new_tokens=30)
    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(lambda text: model.generate(text, max_new_tokens=30), TEXTS * 4)) == expected * 4


def test_a_stream_holds_its_release_and_closing_it_frees_its_cache(folder, monkeypatch):
    closed, close = [], Sequences.close
    monkeypatch.setattr(Sequences, "close", lambda self: closed.append(self.length) or close(self))
    stream = pipeline.load(folder).stream("Hello", max_new_tokens=40)
    gc.collect()
    assert next(stream)
    assert not closed
    stream.close()
    assert len(closed) == 1
    assert closed[0] < 30


def test_a_closed_release_generates_no_more(model):
    stream = model.stream("Hello", max_new_tokens=40)
    next(stream)
    model.close()
    for call in (lambda: next(stream), lambda: model.generate("Hello")):
        with pytest.raises(pipeline.FleetError, match="has been closed"):
            call()


def test_a_text_that_fills_the_context_is_not_cut_in_silence(model):
    with pytest.warns(RuntimeWarning, match=f"filled the release's context of {CONTEXT}"):
        assert model.generate_ids("Hello") == model.generate_ids("Hello", max_new_tokens=CONTEXT - 5)


def test_a_setting_that_is_not_carried_out_is_told_once(tmp_path):
    task = Generate(Decoding(ignored=("num_beams", "stop_strings")))
    with pipeline.load(release(tmp_path, toy_decoder(), task), threads=1) as model:
        with pytest.warns(RuntimeWarning, match="asks for num_beams, stop_strings, which") as told:
            for _ in range(2):
                model.generate("Hello", max_new_tokens=2)
                list(model.stream("Hello", max_new_tokens=2))
        assert [warning.filename for warning in told] == [__file__]


@pytest.mark.parametrize(
    ("prompts", "options", "says"),
    [
        (
            "Hello",
            {"max_new_tokens": 44},
            "5 tokens and 44 new ones .* context of 48. Set max_new_tokens to 43",
        ),
        (["Hello", "x" * 48], {}, r"prompts\[1\]: 48 tokens .* Shorten it"),
        ("", {}, "it has no tokens"),
        ("\ud83d", {}, "half of a character"),
        ([1, 257], {}, "has no token 257"),
        (None, {}, "Give a text, a list of messages"),
        ([{"content": "Hi"}], {}, "has no role"),
        ("Hello", {"num_beams": 4}, "no option num_beams. Its options are max_new_tokens"),
        ("Hello", {"max_new_tokens": 0}, ">= 1 - at `max_new_tokens`"),
        ("Hello", {"top_p": 1.5}, "top_p"),
        ("Hello", {"language": "de"}, "no language 'de'"),
    ],
)
def test_what_cannot_be_done_is_explained(model, prompts, options, says):
    with pytest.raises(pipeline.FleetError, match=says):
        model.generate(prompts, **options)


def test_a_call_of_the_wrong_kind_names_the_right_one(model, publish, out):
    with pytest.raises(pipeline.FleetError, match="call its `generate`"):
        model("Hello")
    with pytest.raises(pipeline.FleetError, match="takes one prompt"):
        model.stream(TEXTS)
    with pytest.raises(pipeline.FleetError, match=r"does not generate.*`task: generate`"):
        pipeline.load(f"{out}/{publish()}").generate("Hello")


def test_an_encoder_decoder_generates_and_is_no_function(tmp_path):
    graphs, texts = toy_encoder_decoder(), ["A long one", "Hi", "Yo"]
    sources = [{"input_ids": TOKENIZER([text], return_tensors="np").input_ids} for text in texts]
    expected = [generate_tokens(on_the_cpu(graphs), RULES, source, 8)[0] for source in sources]
    with pipeline.load(release(tmp_path, graphs, EncodeAndGenerate(RULES))) as model:
        assert model.generate(texts, max_new_tokens=8) == TOKENIZER.batch_decode(expected)
        with pytest.raises(pipeline.FleetError, match="it has 17 tokens, and the release takes at most 16"):
            model.generate("x" * 17, max_new_tokens=8)
        with pytest.raises(pipeline.FleetError, match="Call its `generate"):
            model(sources[0])


def test_it_never_imports_pytorch(folder):
    script = """
import sys, pipeline
assert pipeline.load(sys.argv[1]).generate([{"role": "user", "content": "Hi"}], max_new_tokens=8)
assert not {"torch", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, folder], check=True)
