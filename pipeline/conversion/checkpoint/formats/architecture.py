"""The files of a timm or transformers folder that decide its graph, in a form that fine-tunes share."""

import json
import shutil
from pathlib import Path

from pipeline.conversion.checkpoint.adapters.files import LAYOUT_FILE
from pipeline.conversion.checkpoint.locating import read_json
from pipeline.conversion.checkpoint.source import CONFIG_FILE, PROCESSOR_FILES, Source

_PROVENANCE = ("_name_or_path", "transformers_version", "torch_dtype", "dtype")
_OVERRIDDEN = ("use_cache",)  # trainers switch it off, and loading does not read it
_LABEL_NAMES = ("label2id", "label_names", "label_descriptions", "labels")


def write_architecture(source: Source, folder: Path) -> None:
    config = read_json(source.folder / CONFIG_FILE)
    ignored = (*_PROVENANCE, *_OVERRIDDEN, *_LABEL_NAMES)
    config = {key: value for key, value in config.items() if key not in ignored}
    if config.get("id2label"):  # it also says how many classes there are
        config["id2label"] = {str(index): f"LABEL_{index}" for index in range(len(config["id2label"]))}
    folder.mkdir()
    (folder / CONFIG_FILE).write_text(json.dumps(config, sort_keys=True))
    code = ["*.py"] if source.loading.trust_remote_code else []
    patterns = ["modules.json", LAYOUT_FILE, f"[0-9]*_*/{CONFIG_FILE}", *code]
    if any(name.endswith("ForObjectDetection") for name in config.get("architectures") or ()):
        patterns += PROCESSOR_FILES  # the processor says how its queries become detections
    for file in (file for pattern in patterns for file in source.folder.glob(pattern)):
        copy = folder / file.relative_to(source.folder)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)
