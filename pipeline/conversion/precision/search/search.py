"""Finding the most quantized scheme that keeps a tolerance. It sees calibration samples only."""

from dataclasses import replace

from pipeline.conversion.precision.layers import Layer
from pipeline.conversion.precision.quantize.clipping import METHODS
from pipeline.conversion.precision.quantize.quantizer import Quantizer, Style
from pipeline.conversion.precision.quantize.scheme import LayerScheme
from pipeline.conversion.precision.search.fallback import fewest_to_spare
from pipeline.conversion.precision.search.goal import Deviation
from pipeline.conversion.precision.search.trials import Trials

SMOOTHING_STRENGTHS = (0.6, 0.75, 0.9)
# With such a margin on so many samples, the rest are not run.
_EARLY_PASSES = ((16, 3), (32, 2))
_LAYERS_RESTYLED = 4
# More smoothing costs a few percent of the time, and a layer that later has to return to float far more.
_THRIFTY_MARGIN = 1.5


class Search:
    """`choice` is the best so far. Every change to it is kept only if the outputs come closer to float."""

    def __init__(
        self, layers: list[Layer], quantizer: Quantizer, trials: Trials, method: str, few: int
    ) -> None:
        self._layers = layers
        self._quantizer = quantizer
        self._trials = trials
        self._methods = METHODS if method == "auto" else (method,)
        self._may_scale_at_run_time = method == "auto" and quantizer.kernels.run_time_scales
        self.style = Style(self._methods[0], corrected=True)
        if not quantizer.kernels.tensor_cores:
            self.style = replace(self.style, smoothing=SMOOTHING_STRENGTHS[1], thrifty=True)
        self.choice = self._styled(self.style)
        self.sensitivities: dict[Layer, float] = {}
        self._sensitivity_passes = 4 if trials.rehearsal.is_narrow else 1
        self._few = few
        self._screened = self._screen(self.style, self.choice)

    def recover(self) -> Deviation | None:
        """Improve the fully quantized graph. Returns its outcome if that still misses the tolerance."""
        methods = list(self._methods[1:])
        if methods:
            self._consider_method(methods.pop(0))
        if self.style.thrifty:
            if not self._screened.missed() and self._miss(_THRIFTY_MARGIN) is None:
                return None
        else:
            # Where neither the widest clip nor the one of least error is near, smoothing is the better bet.
            while methods and not self._screened.missed():
                self._consider_method(methods.pop(0))
            # Smoothing is not always free at run time, so only a graph that needs it gets it.
            if not self._screened.missed():
                self._consider(replace(self.style, corrected=False))
                if self._miss() is None:
                    return None
        weak, middle, strong = (Style(self.style.method, True, strength) for strength in SMOOTHING_STRENGTHS)
        self._consider(middle)
        if not self._consider(strong):
            self._consider(weak)
        if self.style.thrifty:  # which it began with, untried
            self._consider(replace(self.style, smoothing=0, thrifty=False))
        for method in () if self.style.smoothing else methods:
            self._consider_method(method)
        if self.style.corrected:
            self._consider(replace(self.style, corrected=False))
        outcome = self._miss()
        # Such scales are slower, and make a sample's result depend on the rest of its batch.
        styles = (self.style, Style(self.style.method)) if outcome and self._may_scale_at_run_time else ()
        is_better = [self._consider(replace(style, at_run_time=True)) for style in styles]
        return self._miss() if any(is_better) else outcome

    def fall_back(self, outcome: Deviation, costs: dict[Layer, float], least_share: float) -> set[Layer]:
        """The layers to leave in float."""
        if self._measure_sensitivities():
            outcome = self._trials.run(self.choice, self._trials.samples)
            if outcome.is_safe(outcome.margin):
                return set()

        def run(floats: frozenset[Layer]) -> Deviation:
            choice = {layer: numbers for layer, numbers in self.choice.items() if layer not in floats}
            return self._trials.run(choice, self._trials.samples)

        budget = (1 - least_share) * sum(sorted(costs.values()))
        return set(fewest_to_spare(self.sensitivities, costs, outcome, run, budget))

    def _styled(self, style: Style) -> dict[Layer, LayerScheme]:
        return {layer: self._quantizer.quantize(layer, style) for layer in self._layers}

    def _screen(self, style: Style, choice: dict[Layer, LayerScheme]) -> Deviation:
        outcome = self._trials.run(choice, self._few)
        print(f"{style}: error {outcome.error**0.5:.4g}")
        return outcome

    def _consider(self, style: Style, choice: dict[Layer, LayerScheme] | None = None) -> bool:
        """Returns whether it did better."""
        choice = choice or self._styled(style)
        if (outcome := self._screen(style, choice)).error < self._screened.error:
            self.style, self.choice, self._screened = style, choice, outcome
        return self.choice is choice

    def _consider_method(self, method: str) -> None:
        clipped = {
            layer: self._quantizer.clipped(layer, self.choice[layer], method) for layer in self._layers
        }
        self._consider(replace(self.style, method=method), clipped)

    def _miss(self, spare: float = 1) -> Deviation | None:
        """None if the choice is safe, with its error `spare` times as large."""
        outcome = self._screened
        for samples, margin in _EARLY_PASSES:
            outcome = self._trials.run(self.choice, samples, outcome)
            if outcome.is_safe(max(margin, spare * outcome.margin)):
                return None
        outcome = self._trials.run(self.choice, self._trials.samples, outcome)
        print(f"{outcome}, margin {outcome.margin:.3g}")
        return None if outcome.is_safe(spare * outcome.margin) else outcome

    def _measure_sensitivities(self) -> bool:
        """The error of each layer alone. The worst try other styles: returns whether one did better."""
        # On average, a layer alone runs half of the graph.
        samples = max(1, 2 * self._sensitivity_passes * self._trials.samples // len(self._layers))
        for layer, error in zip(self._layers, self._trials.each_alone(self._layers, samples), strict=True):
            self.sensitivities[layer] = error(self.choice[layer])
        notable = sum(self.sensitivities.values()) / 10
        worst = sorted(self._layers, key=lambda layer: -self.sensitivities[layer])[:_LAYERS_RESTYLED]
        worst = [layer for layer in self._layers if layer in worst and self.sensitivities[layer] > notable]
        strengths = [0, *(each for each in SMOOTHING_STRENGTHS if each != self.style.smoothing)]
        changed = False
        for layer, error in zip(worst, self._trials.each_alone(worst, samples), strict=True):
            for strength in strengths:
                style = replace(self.style, method=self._methods[0], smoothing=strength, thrifty=False)
                numbers = self._quantizer.quantize(layer, style)
                if (found := error(numbers)) < 0.7 * self.sensitivities[layer]:  # by more than luck
                    print(f"{layer.path}: {style}")
                    self.choice[layer], self.sensitivities[layer], changed = numbers, found, True
        return changed
