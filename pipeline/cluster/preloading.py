"""Which libraries a run is about to need, judging by its first stage. A wrong guess costs only time."""

from pipeline.models.source import CONFIG_FILE
from pipeline.stages.base import Stage
from pipeline.stages.fetch import Fetch
from pipeline.stages.model_stage import ModelStage

_GRAPHS = ("pipeline.graph.cleanup",)
_PYTORCH = ("pipeline.models.loading", "pipeline.models.templates", *_GRAPHS)
_TRANSFORMERS = ("transformers.modeling_utils", "transformers.modeling_layers")
_ONLY_TRANSFORMERS_HAS = {"tokenizer_config.json", "tokenizer.json", "preprocessor_config.json"}


def modules_for(stage: Stage) -> tuple[str, ...]:
    if isinstance(stage, Fetch):
        names = set(map(stage.name_of, stage.files))
    elif isinstance(stage, ModelStage):
        names = set(stage.source.files)
    else:
        return _GRAPHS
    if CONFIG_FILE in names:
        return (*_PYTORCH, *(_TRANSFORMERS if names & _ONLY_TRANSFORMERS_HAS else ["timm"]))
    return _GRAPHS if any(name.endswith(".onnx") for name in names) else _PYTORCH
