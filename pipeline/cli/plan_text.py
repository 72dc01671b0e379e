"""A plan as text: a few lines for each model that has work, or a line for every stage."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from pipeline.core.wording import plural, printable, some_of
from pipeline.fleet.plan import Plan, PlannedStage

MAX_REASONS = 3  # a model's first stages tell the cause; most of the later ones only follow from it
MAX_NAMES = 6


def plan_text(plan: Plan, *, everything: bool = False) -> str:
    stages: dict[str, list[PlannedStage]] = defaultdict(list)
    problems: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for stage in plan.stages:
        stages[stage.model or ""].append(stage)
    for variant, problem in plan.problems.items():
        model, _, scope = variant.partition("/")
        problems[model].setdefault(problem, []).append(scope)
    lines, idle = [], []
    for model in sorted({*stages, *problems}):
        if not (everything or problems[model] or any(stage.action == "run" for stage in stages[model])):
            held = [stage.reason for stage in stages[model] if stage.reason in ("rolled back", "retired")]
            idle.append(f"{model} ({held[0]})" if held else model)
            continue
        lines += [f"{model}: {_counts(stages[model])}", *(_all if everything else _brief)(stages[model])]
        for problem, scopes in problems[model].items():
            lines += f"  {', '.join(scopes)} will end as {problem}".replace("\n", "\n    ").split("\n")
    if idle:
        lines.append(f"Up to date: {some_of(idle, MAX_NAMES)}")
    hint = " --all lists every stage." if plan.to_run and not everything else ""
    return "\n".join(map(printable, [*lines, f"In all, {_counts(plan.stages)}.{hint}"]))


def _counts(stages: list[PlannedStage]) -> str:
    counts = Counter("shared" if stage.is_shared else stage.action for stage in stages)
    others = (f", {counts[kind]:,} {kind}" for kind in ("cached", "shared") if counts[kind])
    return f"{plural(counts['run'], 'stage')} to run{''.join(others)}"


def _brief(stages: list[PlannedStage]) -> Iterator[str]:
    to_run = [stage for stage in stages if stage.action == "run"]
    by_reason: dict[str, list[PlannedStage]] = defaultdict(list)
    for stage in to_run:
        if stage.stage != "publish":
            by_reason[stage.reason.rpartition(": ")[2]].append(stage)
    groups, graphs = list(by_reason.items()), {stage.graph for stage in stages if stage.graph}
    for reason, group in groups[:MAX_REASONS]:
        # A reason may begin with what the stage works on, as in "validation data: its files changed".
        parts = dict.fromkeys(stage.reason.rpartition(": ")[0] for stage in group)
        yield f"  {_names(group, graphs)} ({', '.join(parts) + ': ' if all(parts) else ''}{reason})"
    if later := [stage for _, group in groups[MAX_REASONS:] for stage in group]:
        yield f"  then {_names(later, graphs)}"
    if scopes := [f"{stage.target}/{stage.precision}" for stage in to_run if stage.stage == "publish"]:
        yield f"  publish what passes of {', '.join(scopes)}"


def _names(stages: list[PlannedStage], graphs: set[str]) -> str:
    """Each kind of stage once, with its graph where it does not run for all of them."""
    found: dict[str, set[str]] = defaultdict(set)
    for stage in stages:
        found[stage.stage] |= {stage.graph} if stage.graph else graphs
    return ", ".join(
        name if its == graphs else f"{'/'.join(sorted(its))} {name}" for name, its in found.items()
    )


def _all(stages: list[PlannedStage]) -> Iterator[str]:
    names = [" ".join(filter(None, (stage.graph, stage.stage))) for stage in stages]
    scopes = ["/".join(filter(None, (stage.target, stage.precision))) for stage in stages]
    name_width, scope_width = (max(map(len, column), default=0) for column in (names, scopes))
    for stage, name, scope in zip(stages, names, scopes, strict=True):
        yield f"  {stage.action:6}  {name:{name_width}}  {scope:{scope_width}}  {stage.reason}"
