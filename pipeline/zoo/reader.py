"""From a zoo file to a `Zoo`, or to one error that lists everything wrong with it."""

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from pipeline.zoo import consistency
from pipeline.zoo.defaults import complete_tolerances, with_defaults
from pipeline.zoo.explain import validated
from pipeline.zoo.includes import Included, read_parts
from pipeline.zoo.locations import local_path
from pipeline.zoo.names import MATCH, folded, name_problem
from pipeline.zoo.schema import Model, Settings, Target, Zoo
from pipeline.zoo.text.parsing import parse
from pipeline.zoo.text.problems import Problems
from pipeline.zoo.text.tree import Entries, Items, Place, Text, listed, suggestion, weight
from pipeline.zoo.values import PassNames, unique

MAX_INHERITED_VALUES = 5_000_000

_EXAMPLES = {"targets": "{cpu: {backend: onnxruntime}}", "models": "[{name: ..., source: ...}]"}


def read_zoo(path: str | os.PathLike[str], pass_names: PassNames) -> tuple[Zoo, dict[str, Any]]:
    """The zoo, and the written values that it was made from, under the same keys."""
    file = Path(local_path(os.fspath(path)))
    problems = Problems()
    return _resolved(read_parts(file, problems), file, problems, pass_names)


def read_text(text: str, file: Path, pass_names: PassNames) -> Zoo:
    """A zoo with no includes and no defaults, as it would be read if it were saved as `file`."""
    problems = Problems()
    entries = parse(text.encode(errors="surrogateescape"), file, problems)
    if not isinstance(entries, Entries):
        raise problems.error()
    return _resolved([Included(entries, Entries(entries.place))], file, problems, pass_names)[0]


def _resolved(
    parts: list[Included], file: Path, problems: Problems, pass_names: PassNames
) -> tuple[Zoo, dict[str, Any]]:
    main = parts[0].entries
    own_settings = Entries(main.place, (item for item in main.items() if item[0] in Settings.model_fields))
    settings = validated(Settings, own_settings, main.place, problems)
    targets, written_targets = _targets(parts, problems)
    models = [
        (model, written)
        for written, own in _written_models(parts, problems)
        if (model := _model(written, own, written_targets, problems, pass_names))
    ]
    for key, example in _EXAMPLES.items():
        if not any(part.entries.get(key) for part in parts):
            problems.add(main.place_of(key), f"the zoo has no {key}. Add {key}: {example}.")
    if problems or settings is None:
        raise problems.error()
    zoo = Zoo.model_construct(
        **dict(settings),
        path=str(file),
        targets=targets,
        models=tuple(model for model, _ in models),
        warnings=unique(text for both in models for text in consistency.model_warnings(*both)),
    )
    return zoo, {**own_settings, "targets": written_targets, "models": [written for _, written in models]}


def _claim(kind: str, name: Text, place: Place, taken: dict[str, Place], problems: Problems) -> None:
    """Each name is one folder of the output, so no two may be the same."""
    if problem := name_problem(name.replace(MATCH, "x") if kind == "model" else name):
        problems.add_unless_explained(name.place, problem)
    elif first := taken.get(folded(name)):
        problems.add(place, f"there is already a {kind} named '{name}' at {first}. Rename one.")
    else:
        taken[folded(name)] = place


def _targets(parts: list[Included], problems: Problems) -> tuple[dict[str, Any], dict[str, Any]]:
    """Resolved and as written. One with a problem is None, so that its models are not blamed too."""
    taken: dict[str, Place] = {}
    targets: dict[str, Any] = {}
    all_written: dict[str, Any] = {}
    for part in parts:
        written = part.entries.get("targets") or Entries(part.entries.place)
        if not isinstance(written, Entries):
            message = f"targets must be a mapping by name. Write it as {_EXAMPLES['targets']}."
            problems.add(part.entries.place_of("targets"), message)
            continue
        all_written.update(written)
        for name, entries in written.items():
            _claim("target", name, name.place, taken, problems)
            targets[str(name)] = target = validated(Target, entries, name.place, problems, ("targets", name))
            if target:
                _add(consistency.target_problems(target), entries, problems)
    return targets, all_written


def _written_models(parts: list[Included], problems: Problems) -> Iterator[tuple[Entries, Entries]]:
    """Each model with its defaults, and without."""
    taken: dict[str, Place] = {}
    inherited = 0
    for part in parts:
        place, models = part.entries.place_of("models"), _listed_models(part.entries.get("models"))
        inherited += len(models) * weight(part.defaults)
        if inherited > MAX_INHERITED_VALUES:
            problems.add(place, f"the models inherit over {MAX_INHERITED_VALUES:,} values. Shorten defaults.")
            return
        for own in models:
            if not isinstance(own, Entries):
                message = "a model must be a mapping. Start each with '- name:', and give it a source:."
                problems.add(getattr(own, "place", place), message)
                continue
            written = with_defaults(own, part.defaults)
            if isinstance(name := written.get("name"), Text):
                _claim("model", name, own.place_of("name"), taken, problems)
            yield written, own


def _listed_models(written: Any) -> list[Any]:
    """Models are a list, one model alone, or a mapping by name."""
    if isinstance(written, Entries) and all(isinstance(model, Entries) for model in written.values()):
        return [Entries(name.place, {"name": name, **model}) for name, model in written.items()]
    return [] if written is None else listed(written)


def _model(
    written: Entries, own: Entries, targets: Collection[str], problems: Problems, pass_names: PassNames
) -> Model | None:
    if written.get("targets") is None:
        written["targets"] = Items(written.place, targets or ["none"])
    for name in listed(written["targets"]):
        if isinstance(name, Text) and targets and name not in targets:
            problems.add_unless_explained(name.place, f"unknown target '{name}'. {suggestion(name, targets)}")
    written["tolerance"] = complete_tolerances(written, problems)
    model = validated(Model, written, own.place, problems, context=pass_names)
    if model is None:
        return None
    model = _with_inherited_dims(model, own)
    _add(consistency.model_problems(model), written, problems)
    return model


def _with_inherited_dims(model: Model, own: Entries) -> Model:
    """`defaults` may give ranges for axes that only some models have. Where `inputs` shows which, they go."""
    own_dims = {dim for profile in listed(own.get("dims")) for dim in profile or ()}
    inherited = sorted({dim for profile in model.dims for dim in profile} - own_dims)
    if not model.inputs:
        return model.model_copy(update={"inherited_dims": tuple(inherited)})
    spare = set(inherited) - set(consistency.dynamic_dims(model))
    profiles = ({dim: sizes for dim, sizes in profile.items() if dim not in spare} for profile in model.dims)
    return model.model_copy(update={"dims": tuple(filter(None, profiles))})


def _add(found: Iterable[consistency.Problem], written: Any, problems: Problems) -> None:
    for key, message in found:
        place = written.place_of(key) if isinstance(written, Entries) else written.place
        problems.add_unless_explained(place, message)
