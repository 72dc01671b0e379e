"""One model taken through the stages in this process, as a run would take it."""

from pipeline.api import load_zoo
from pipeline.conversion.attempt import Order
from pipeline.conversion.engine.steps import TargetNodes, build
from pipeline.conversion.precision.steps import lower
from pipeline.conversion.validate.steps import check
from pipeline.core.tolerance import Limits
from pipeline.core.variants import Variant
from pipeline.runtime.judging.verdict import judge
from pipeline.zoo.schema import DEFAULT_TOLERANCES, Target
from tests.support.stages import LocalStages
from tests.support.zoos import HEAD, write_zoo


class Conversion:
    """`lines` are the model's keys in a zoo that lies in `folder`."""

    def __init__(self, folder, *lines):
        keys = "".join(f"    {line}\n" for line in (*lines, "precisions: [fp32, fp16, bf16, int8]"))
        [self.model] = load_zoo(write_zoo(folder, f"{HEAD}models:\n  - name: m\n{keys}")).models
        self.stages = LocalStages(folder / "stages")
        self.prepared = self.stages.prepare(self.model)

    def lower(self, dialect, precision):
        return self.stages.recipe(lower, self.model, self.prepared, dialect, precision)

    def order(self, precision):
        target = Target(backend="tensorrt-rtx", gpu="sm89")
        return Order(Variant(self.model.name, "ada", precision), self.model, target)

    def metrics(self, lowered):
        return self.stages.recipe(check, self.order("fp32"), self.prepared, lowered.artifact).info.metrics

    def misses(self, lowered, precision):
        return judge(self.metrics(lowered), Limits(**DEFAULT_TOLERANCES[precision]))

    def engine(self, lowered):
        order, graph, signature = self.order("fp32"), lowered.artifact, self.prepared.signature
        built = self.stages.recipe(
            lambda steps: build(steps, order, TargetNodes(steps, order), graph, signature)
        )
        return (self.stages.folder(built) / "model.plan").read_bytes()
