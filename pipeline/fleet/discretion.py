"""Keeping the `args` of a model's functions out of its rows and logs, where its code may have put them."""

from pipeline.scheduler.usercode.secrets import Masks
from pipeline.zoo.schema import Factory, Metric, Model, OwnMetric


def hiding_args(model: Model) -> Masks:
    """Puts `<args.NAME>` in place of each argument's value."""
    metrics = (tolerance.metric for tolerance in model.tolerance.values())
    functions = (
        model.architecture,
        model.data.calibration,
        model.data.validation,
        model.quality.metric,
        *metrics,
    )
    args = [function.args for function in functions if isinstance(function, Factory | Metric | OwnMetric)]
    return Masks(((f"args.{name}", value) for each in args for name, value in each.items()), but=[model.name])
