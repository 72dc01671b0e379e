"""The builder's options that a target's backend, GPU or precision rules out."""

from pipeline.core.backends import TRAITS
from pipeline.core.precisions import PRECISIONS
from pipeline.core.variants import Precision
from pipeline.runtime.runners.tensorrt.backend import AMPERE
from pipeline.zoo.schema import Target


def options_refusal(target: Target, precision: Precision, compute_capability: int | None) -> str | None:
    options = target.builder
    if TRAITS[target.backend].gpu == "optional" and (
        options.version_compatible or options.hardware_compatible
    ):
        return (
            f"The {target.backend} backend has neither `version_compatible` nor `hardware_compatible`. "
            "Remove the option, or use `backend: tensorrt`."
        )
    if options.hardware_compatible != "ampere_plus":
        return None
    promise = f"`hardware_compatible: ampere_plus` is for every GPU from sm{AMPERE} on"
    if compute_capability is not None and compute_capability < AMPERE:
        return f"{promise}, and this target is sm{compute_capability}. Remove the option."
    if (needed := PRECISIONS[precision].min_compute_capability) > AMPERE:
        return (
            f"{promise}, and {precision} needs sm{needed} or newer. "
            "Use `same_compute_capability`, or another precision for this target."
        )
    return None
