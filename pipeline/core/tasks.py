"""A model is named graphs and a task. The task says how the graphs are driven to answer one call.

Validation and `load` both call `Task.run`, so what a user calls is what was measured.
"""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from msgspec import Struct

if TYPE_CHECKING:
    from pipeline.core.batches import Arrays

ONLY_GRAPH = "model"  # the name of the graph of a model that has one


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


Task = OnePass | TwoTowers
