"""A model is named graphs and a task. The task says how the graphs are driven to answer one call.

Validation and `load` both call `Task.run`, or for a task that generates both go through
`runtime/generation/sequences.py`, so what a user calls is what was measured.
"""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from msgspec import Struct

from pipeline.core.errors import ModelError

if TYPE_CHECKING:
    from pipeline.core.batches import Arrays

ONLY_GRAPH = "model"  # the name of the graph of a model that has one
ENCODER, FIRST_DECODER, STEP_DECODER = "encoder_model", "decoder_model", "decoder_with_past_model"


def folder_of(graph: str) -> str:
    """The prefix of a graph's files in a release. Below it they lie as those of a one-graph release do."""
    return "" if graph == ONLY_GRAPH else f"{graph}/"


class Graph(NamedTuple):
    inputs: Collection[str]
    run: "Callable[[Arrays], Arrays]"


class OnePass(Struct, frozen=True, tag_field="name", tag="one-pass"):
    """One call of one graph."""

    graphs: ClassVar[tuple[str, ...]] = (ONLY_GRAPH,)

    def run(self, graphs: Mapping[str, Graph], inputs: "Arrays") -> "Arrays":
        return graphs[ONLY_GRAPH].run(inputs)


class TwoTowers(Struct, frozen=True, tag_field="name", tag="two-towers"):
    """CLIP and its kin: texts and images become unit vectors, whose products score each pair.

    Only the towers that are given an input run, so either can be used alone.
    """

    graphs: ClassVar[tuple[str, ...]] = ("text", "image")
    logit_scale: float
    logit_bias: float = 0.0

    def run(self, graphs: Mapping[str, Graph], inputs: "Arrays") -> "Arrays":
        outputs: Arrays = {}
        for graph in graphs.values():
            if any(name in inputs for name in graph.inputs):
                outputs |= graph.run(inputs)
        if "text_embeds" in outputs and "image_embeds" in outputs:
            cosines = outputs["image_embeds"] @ outputs["text_embeds"].T
            outputs["logits_per_image"] = self.logit_scale * cosines + self.logit_bias
        return outputs


class Decoding(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a checkpoint's generation settings ask of a greedy search."""

    end_tokens: tuple[int, ...] = ()
    pad_token: int = 0
    # What an encoder-decoder's output starts with. None stands for the language, which the model chooses.
    start_tokens: tuple[int | None, ...] = ()
    languages: dict[str, int] = {}  # the token of each, by its code
    after_language: tuple[int, ...] = ()  # the rest of the start, if the caller names the language
    forced_first_token: int | None = None
    forced_last_tokens: tuple[int, ...] = ()
    suppressed_tokens: tuple[int, ...] = ()
    suppressed_first_tokens: tuple[int, ...] = ()
    banned_sequences: tuple[tuple[int, ...], ...] = ()
    min_length: int = 0  # with the prompt
    min_new_tokens: int | None = None  # takes the place of `min_length`
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    ignored: tuple[str, ...] = ()  # the settings that would change the tokens, and are not carried out


class Generate(Struct, frozen=True, tag_field="name", tag="generate"):
    """A decoder that continues a text. Its one graph takes both the prompt and each later token."""

    graphs: ClassVar[tuple[str, ...]] = (ONLY_GRAPH,)
    decoding: Decoding = Decoding()

    def run(self, graphs: Mapping[str, Graph], inputs: "Arrays") -> "Arrays":
        """One call, for a caller that keeps the cache itself."""
        return graphs[ONLY_GRAPH].run(inputs)


class EncodeAndGenerate(Struct, frozen=True, tag_field="name", tag="encode-and-generate"):
    """An encoder reads a text, a recording or an image, and a decoder writes a text about it."""

    graphs: ClassVar[tuple[str, ...]] = (ENCODER, FIRST_DECODER, STEP_DECODER)
    decoding: Decoding = Decoding()

    def run(self, graphs: Mapping[str, Graph], inputs: "Arrays") -> "Arrays":
        raise ModelError(
            "An encoder-decoder cannot be called like a function, since it answers one token at a time",
            "Call its `generate(prompts, max_new_tokens=N)`.",
        )


Generating = Generate | EncodeAndGenerate
Task = OnePass | TwoTowers | Generate | EncodeAndGenerate
