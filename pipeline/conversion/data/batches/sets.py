"""Dividing the samples between calibration and validation, and writing the batch folders."""

from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path

from pipeline.conversion.data.batches.batching import batches, samples_a_batch
from pipeline.conversion.data.batches.corners import corner_batches
from pipeline.conversion.data.batches.spool import Parked
from pipeline.conversion.data.encoder import Encoder
from pipeline.conversion.data.samples_stage import Sampled
from pipeline.conversion.data.stand_ins import StandIns
from pipeline.core.batches import Batch, write_batches
from pipeline.runtime.preprocess.layout import Layout

_HELD_OUT_SHARE = 0.2
_MAX_RANDOM_BATCHES = 8


def write_sets(
    out: Path, encoder: Encoder, calibration: list[Parked], validation: list[Parked], limits: tuple[int, int]
) -> Sampled:
    """`limits` are the most samples wanted for calibration and for validation."""
    layout, stand_ins, warnings = encoder.layout, encoder.stand_ins, list(encoder.warnings)
    padding = encoder.padding if calibration or validation else encoder.padding_of_stand_ins
    # Sorted by content, so that the order of the data changes no batch, and so no scale.
    calibration = sorted(calibration, key=attrgetter("digest"))
    origin = "validation" if validation else "held-out calibration" if calibration else "random"
    if calibration and not validation:
        calibration, validation = _hold_out(calibration, *limits)
        if not calibration:
            warnings.append("The calibration data has one distinct sample, which was used for validation.")
    seen = {sample.digest for sample in calibration}
    if overlap := sum(sample.digest in seen for sample in validation):
        warnings.append(
            f"The calibration and validation data overlap: {overlap} of {len(validation)} validation samples "
            "were also calibrated on, which flatters a quantized model."
        )
    if calibration:
        write_batches(out / "calibration", batches(calibration, layout, padding))
        write_batches(out / "calibration-shapes", corner_batches(calibration, layout, padding, stand_ins))
    checked = (
        batches(validation, layout, padding) if validation else _random_batches(layout, stand_ins, limits[1])
    )
    validation_samples = write_batches(out / "validation", checked)
    write_batches(out / "shapes", corner_batches(validation, layout, padding, stand_ins))
    undescribed = [] if validation else stand_ins.undescribed
    is_one = 1 in (validation_samples, len({sample.digest for sample in validation}))
    return Sampled(len(calibration), validation_samples, origin, undescribed, is_one, overlap, warnings)


def _hold_out(
    samples: list[Parked], calibration_limit: int, validation_limit: int
) -> tuple[list[Parked], list[Parked]]:
    """A fifth, or all that calibration can spare. The copies of a held-out sample go with it."""
    spare = len(samples) - calibration_limit
    held_out = samples[: min(max(int(len(samples) * _HELD_OUT_SHARE), spare, 1), validation_limit)]
    rest = [sample for sample in samples[len(held_out) :] if sample.digest != held_out[-1].digest]
    return rest[:calibration_limit], held_out


def _random_batches(layout: Layout, stand_ins: StandIns, limit: int) -> Iterator[Batch]:
    sizes = layout.signature.sizes("opt")
    size = layout.batch_size(sizes)
    step = samples_a_batch(limit, size)
    for seed, start in enumerate(range(0, limit, step)[:_MAX_RANDOM_BATCHES]):
        yield Batch(str(seed), stand_ins.batch(sizes, seed), min(step, limit - start), size)
