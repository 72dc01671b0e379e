"""The files of an adapter, and which of them take the place of its base's. The driver imports this module.

Later stages see the base's folder with the adapter's tokenizer, the configuration of the merged model and
`LAYOUT_FILE`. `ADAPTER_FOLDER` holds all that differs between adapters of one kind.
"""

from dataclasses import replace
from fnmatch import fnmatchcase

from pipeline.conversion.checkpoint.source import CONFIG_FILE, PROCESSOR_FILES
from pipeline.store.artifact import Artifact

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# No listing has hidden files, so these names meet none of a user's.
BASE_FOLDER = ".base"  # in a release's provenance
ADAPTER_FOLDER = ".adapter"
LAYOUT_FILE = ".layout.json"
MERGED_FILE = f"{ADAPTER_FOLDER}/merged.safetensors"  # the tensors that are not the base's

_VOCABULARIES = ("tokenizer.json", "vocab.*", "merges.txt", "*.model", "*.spm", "*.tiktoken", "*.codes")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TOKENIZER = (*_VOCABULARIES, *_TOKENIZER_SETTINGS, "chat_template.jinja")
_POOLING = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "[0-9]*_*/*")
_SETTINGS = ("tokenizer_config.json", "chat_template.*", "generation_config.json")


def with_adapters_settings(base: Artifact, adapter: Artifact, *, pools: bool) -> Artifact:
    """A tokenizer is replaced whole, since the files of two would not agree. No code is taken."""
    for signs, group in ((_VOCABULARIES, _TOKENIZER), (PROCESSOR_FILES,) * 2, (_POOLING[:1], _POOLING)):
        if only(adapter, *signs).files:
            base = without(base, *group) | without(only(adapter, *group), "*.py", "*/*.py")
    base |= only(adapter, *_SETTINGS)
    return base if pools else without(base, *_POOLING)


def replaced_tokenizer(base: Artifact, adapter: Artifact) -> Artifact | None:
    """The base's tokenizer and code, if the adapter has a tokenizer of its own."""
    return only(base, *_TOKENIZER, CONFIG_FILE, "*.py") if only(adapter, *_VOCABULARIES).files else None


def only(artifact: Artifact, *patterns: str) -> Artifact:
    return replace(artifact, files={n: blob for n, blob in artifact.files.items() if _matches(n, patterns)})


def without(artifact: Artifact, *patterns: str) -> Artifact:
    files = {name: blob for name, blob in artifact.files.items() if not _matches(name, patterns)}
    return replace(artifact, files=files)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(name.count("/") == each.count("/") and fnmatchcase(name, each) for each in patterns)
