"""How a merged model differs from what its config.json builds. Adapters of one kind share this."""

from collections import defaultdict
from pathlib import Path

import msgspec
from torch import nn

from pipeline.conversion.checkpoint.adapters.files import LAYOUT_FILE


class Layout(msgspec.Struct, frozen=True):
    base_vocabulary: int | None  # where the adapter has another
    # Each group shares a weight that the base ties to others too, as when only the embedding was adapted.
    untied: list[list[str]]

    @classmethod
    def read(cls, folder: Path) -> "Layout":
        return msgspec.json.decode((folder / LAYOUT_FILE).read_bytes(), type=cls)

    def write(self, folder: Path) -> None:
        (folder / LAYOUT_FILE).write_bytes(msgspec.json.encode(self))


def tied_names(module: nn.Module) -> list[list[str]]:
    groups = defaultdict(list)
    for name, weight in module.named_parameters(remove_duplicate=False):
        groups[id(weight)].append(name)
    return [names for names in groups.values() if len(names) > 1]


def untie(module: nn.Module, groups: list[list[str]]) -> None:
    """Not by `tie_word_embeddings`, which in some models also decides how the logits are scaled."""
    for names in groups:
        weight = nn.Parameter(module.get_parameter(names[0]).detach().clone())
        for name in names:
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, weight)
