"""Laying a model's own keys over `defaults`, and its tolerances over the built-in ones."""

from typing import Any

from pipeline.core.precisions import EXACT
from pipeline.zoo.schema import DEFAULT_TOLERANCES, Data, Factory, Quality
from pipeline.zoo.text.problems import Problems
from pipeline.zoo.text.tree import Entries, Text, listed, suggestion
from pipeline.zoo.values import precision_named


def with_defaults(own: Entries, defaults: Entries) -> Entries:
    """Mappings merge key by key, except `inputs` and one that names a callable. `~` clears a default."""
    own, defaults = _spelt_out(own), _spelt_out(defaults)
    kinds = [side["preprocess"] for side in (own, defaults) if isinstance(side.get("preprocess"), Entries)]
    if "preprocess" in own and any(kind.get("tokenizer") or kind.get("sample_rate") for kind in kinds):
        defaults.pop("preprocess", None)  # only an image's has keys that go together
    return _merged(own, defaults)


def _spelt_out(model: Entries) -> Entries:
    """A copy with `data: photos/` as the mapping that it stands for, so that it merges as that would."""
    copy = Entries(model.place, model)
    for key, section in (("data", Data), ("architecture", Factory), ("quality", Quality)):
        if isinstance(value := copy.get(key), Text):
            copy[key] = Entries(value.place, {Text.at(value.place, str(section.shorthand)): value})
    return copy


def _merged(own: Entries, defaults: Entries) -> Entries:
    merged = Entries(own.place, defaults)
    for key, value in own.items():
        inherited = merged.get(key)
        if key != "inputs" and isinstance(value, Entries) and isinstance(inherited, Entries):
            if key == "tolerance":  # A model's FP16 must meet the float16 of the defaults.
                spelt = {precision_named(name): name for name in value if precision_named(name)}
                respelt = ((spelt.get(precision_named(name), name), item) for name, item in inherited.items())
                inherited = Entries(inherited.place, respelt)
            if not value.keys() & {"factory", "function"}:
                value = _merged(value, inherited)
        merged.pop(key, None)  # The key goes too, and with it the line that it was on.
        merged[key] = value
    return merged


def complete_tolerances(model: Entries, problems: Problems) -> Any:
    """The model's `tolerance`, with every limit for each precision that it names or builds."""
    written = model.get("tolerance") or Entries(model.place)
    if not isinstance(written, Entries):
        return written
    complete = Entries(written.place)
    seen: dict[str, Text] = {}
    for key, limits in written.items():
        if not (precision := precision_named(key)):
            cause = "tolerance has limits for each precision, as in {int8: {min_cosine: 0.99}}"
            problems.add(
                key.place, f"{cause}, and {key[:60]!r} is none. {suggestion(key, DEFAULT_TOLERANCES)}"
            )
        elif seen.setdefault(precision, key) is not key:
            problems.add(key.place, f"'{key}' and '{seen[precision]}' are one precision. Keep one of them.")
        elif isinstance(limits := limits or Entries(key.place), Entries):
            unset = {name: x for name, x in DEFAULT_TOLERANCES[precision].items() if limits.get(name) is None}
            complete[key] = Entries(limits.place, limits | unset)
        else:
            complete[key] = limits  # The schema reports it.
    for precision in map(precision_named, listed(model.get("precisions") or EXACT.name)):
        if precision and precision not in seen:
            complete[precision] = DEFAULT_TOLERANCES[precision]
    return complete
