"""Laying a model's own keys over `defaults`, and its tolerances over the built-in ones."""

from typing import Any

from pipeline.core.variants import Precision
from pipeline.zoo import spellings
from pipeline.zoo.schema import DEFAULT_TOLERANCES, Data, Factory
from pipeline.zoo.text.tree import Entries, Problems, Text

_precision = spellings.one_of(Precision, spellings.PRECISION_ALIASES)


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
    for key, section in (("data", Data), ("architecture", Factory)):
        if isinstance(value := copy.get(key), Text):
            copy[key] = Entries(value.place, {Text.at(value.place, str(section.shorthand)): value})
    return copy


def _merged(own: Entries, defaults: Entries) -> Entries:
    merged = Entries(own.place, defaults)
    for key, value in own.items():
        inherited = merged.get(key)
        if key != "inputs" and isinstance(value, Entries) and isinstance(inherited, Entries):
            if key == "tolerance":
                inherited = _respelt(inherited, like=value)
            if not value.keys() & {"factory", "function"}:
                value = _merged(value, inherited)
        merged.set(key, value)
    return merged


def _canonical(spelling: Any) -> Any:
    try:
        return _precision(spelling)
    except ValueError:
        return None  # The schema reports it.


def _respelt(tolerances: Entries, like: Entries) -> Entries:
    """So that a model's `FP16` meets the `float16` of the defaults."""
    spellings_used = {_canonical(key): key for key in like if _canonical(key)}
    return Entries(
        tolerances.place,
        ((spellings_used.get(_canonical(key), key), item) for key, item in tolerances.items()),
    )


def complete_tolerances(model: Entries, problems: Problems) -> Any:
    """The model's `tolerance`, with every limit for each precision that it names or builds."""
    written = model.get("tolerance") or Entries(model.place)
    if not isinstance(written, Entries):
        return written
    complete = Entries(written.place)
    seen: dict[str, Text] = {}
    for key, limits in written.items():
        if not (precision := _canonical(key)):
            problems.add(key.place, _not_a_precision(key))
        elif seen.setdefault(precision, key) is not key:
            problems.add(key.place, f"'{key}' and '{seen[precision]}' are one precision. Keep one of them.")
        else:
            complete[key] = _over_built_in(limits or Entries(key.place), precision)
    for precision in map(_canonical, spellings.listed(model.get("precisions") or "fp32")):
        if precision and precision not in seen:
            complete[precision] = DEFAULT_TOLERANCES[precision]
    return complete


def _over_built_in(limits: Any, precision: Precision) -> Any:
    if not isinstance(limits, Entries):
        return limits
    complete = Entries(limits.place, limits)
    complete.update(
        {key: limit for key, limit in DEFAULT_TOLERANCES[precision].items() if limits.get(key) is None}
    )
    return complete


def _not_a_precision(key: str) -> str:
    return (
        f"tolerance has limits for each precision, and {key[:60]!r} is none of "
        f"{', '.join(DEFAULT_TOLERANCES)}. Write it as {{int8: {{min_cosine: 0.99}}}}."
    )
