"""A plan as lines of text."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from pipeline.fleet.plan import Plan


def plan_lines(plan: Plan) -> Iterator[str]:
    for model, group in groupby(plan.stages, lambda stage: stage.model):
        stages = list(group)
        if all(stage.action in ("cached", "skip") for stage in stages):
            yield f"{model}: all cached"
            continue
        yield f"{model}:"
        scopes = ["/".join(filter(None, (stage.target, stage.precision))) for stage in stages]
        name_width, scope_width = max(len(stage.stage) for stage in stages), max(map(len, scopes))
        for stage, scope in zip(stages, scopes, strict=True):
            yield f"  {stage.action:6}  {stage.stage:{name_width}}  {scope:{scope_width}}  {stage.reason}"
    for variant, problem in plan.problems.items():
        yield f"{variant} will end as {problem}"
    counts = Counter(stage.action for stage in plan.stages)
    yield f"{counts['run']} stages to run, {counts['cached']} cached."
