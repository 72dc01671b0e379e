"""One model taken through the stages in this process, as a run would take it."""

import msgspec

from pipeline.convert.checkpoint.steps import prepare
from pipeline.convert.engine.build_stage import Build
from pipeline.convert.engine.probe_stage import Probe
from pipeline.convert.precision.steps import lower
from pipeline.convert.validate.check_stage import Check, Evidence
from pipeline.core.tolerance import Limits
from pipeline.runtime.judging.figures import Metrics
from pipeline.runtime.judging.verdict import judge
from pipeline.zoo.reader import load_zoo
from pipeline.zoo.schema import DEFAULT_TOLERANCES
from tests.support.stages import LocalStages
from tests.support.zoos import HEAD, write_zoo


class Conversion:
    """`lines` are the model's keys in a zoo that lies in `folder`."""

    def __init__(self, folder, *lines):
        keys = "".join(f"    {line}\n" for line in (*lines, "precisions: [fp32, fp16, bf16, int8]"))
        [self.model] = load_zoo(write_zoo(folder, f"{HEAD}models:\n  - name: m\n{keys}")).models
        self.stages = LocalStages(folder / "stages")
        self.prepared = self.stages.recipe(prepare, self.model)

    def lower(self, dialect, precision):
        return self.stages.recipe(lower, self.model, self.prepared, dialect, precision)

    def metrics(self, lowered):
        samples, reference = self.prepared.samples, self.prepared.reference
        evidence = Evidence(samples.artifact, reference.artifact, tuple(reference.info["logits"]))
        return msgspec.convert(self.stages.call(Check(lowered.artifact, evidence)).info["metrics"], Metrics)

    def misses(self, lowered, precision):
        return judge(self.metrics(lowered), Limits(**DEFAULT_TOLERANCES[precision]))

    def engine(self, lowered):
        probe = self.stages.call(Probe("tensorrt-rtx")).artifact
        built = self.stages.call(Build("tensorrt-rtx", lowered.artifact, self.prepared.signature, probe, 89))
        return (self.stages.folder(built) / "model.plan").read_bytes()
