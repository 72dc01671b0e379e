"""Which libraries a run is about to need, judging by its first stage. A wrong guess costs only time."""

from pipeline.convert.checkpoint.model_stage import ModelStage
from pipeline.convert.checkpoint.source import CONFIG_FILE
from pipeline.scheduler.inputs.fetch_stage import Fetch
from pipeline.scheduler.stage import Stage

_GRAPHS = ("pipeline.convert.graph.passes.cleanup",)
_PYTORCH = ("pipeline.convert.checkpoint.loading", "pipeline.convert.graph.export.templates", *_GRAPHS)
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
