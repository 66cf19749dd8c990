"""What the trials of a benchmark add up to, and whether that is worse than before."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, median, pvariance

import numpy
from scipy import stats

# A benchmark has up to 16 figures, and an unchanged product should seldom fail on any of them.
WORSE_BY_CHANCE = 0.005
# Two runs differ by more than the trials within one run do.
MIN_WORSENING = 0.1
# One trial can spoil a figure that is the largest of all, and a test of means would not notice.
MAX_GROWTH_OF_LARGEST = 2


@dataclass(frozen=True)
class Figure:
    key: str
    """Trials without this value do not count."""
    label: str
    at_least: float | None = None
    at_most: float | None = None
    """The target also says which way is worse. A figure without one is only shown."""

    def values_in(self, trials):
        values = (trial.values.get(self.key) for trial in trials)
        return [value for value in values if isinstance(value, int | float)]

    def row(self, trials):
        values = self.values_in(trials)
        if not values:
            return [self.label, "Not measured", self.target()]
        value = self.summarise(values)
        is_too_low = self.at_least is not None and value < self.at_least
        is_too_high = self.at_most is not None and value > self.at_most
        missed = ", **missed**" if is_too_low or is_too_high else ""
        return [self.label, self.describe(values), self.target() + missed]

    def target(self):
        if self.at_least is not None:
            return f"At least {self.show(self.at_least)}"
        if self.at_most is not None:
            return f"At most {self.show(self.at_most)}"
        return ""

    def got_worse(self, before, now):
        return bool(self.target() and self.values_in(before) and self.values_in(now) and self.differs(before, now))


@dataclass(frozen=True)
class Rate(Figure):
    """How often something is true, with its exact 95% interval."""

    is_promise: bool = False
    """It never fails by chance, so a first failure counts as worse."""

    def summarise(self, values):
        return fmean(values)

    def show(self, value):
        percent = 100 * value
        # Near the ends, a whole number would read as none or all.
        digits = 0 if 2 <= percent <= 98 else 2 if min(percent, 100 - percent) < 0.1 else 1
        return f"{round(percent, digits):g}%"

    def target(self):
        if self.at_most == 0:
            return "None"
        return "All" if self.at_least == 1 else super().target()

    def describe(self, values):
        interval = stats.binomtest(sum(values), len(values)).proportion_ci()
        low = self.show(interval.low).removesuffix("%")
        return f"{sum(values):,} of {len(values):,} ({low} to {self.show(interval.high)})"

    def differs(self, before, now):
        failure = self.at_least is None
        old = self.values_in(before)
        new = self.values_in(now)
        if self.is_promise and failure in new and failure not in old:
            return True
        counts = [[values.count(failure), values.count(not failure)] for values in (new, old)]
        return stats.fisher_exact(counts, alternative="greater").pvalue < WORSE_BY_CHANCE


@dataclass(frozen=True)
class Median(Figure):
    """A number, with the least and the most that a trial gave."""

    unit: str = ""
    summarise: Callable = median

    def show(self, value):
        return f"{three_digits(value)}{self.unit}"

    def describe(self, values):
        if len(values) == 1:
            return f"{self.show(values[0])} (one trial)"
        spread = f"{three_digits(min(values))} to {three_digits(max(values))}"
        return f"{self.show(self.summarise(values))} ({spread} in {len(values):,} trials)"

    def got_worse(self, before, now):
        """Even a ratio to a peer depends on the machine."""
        machines = {trial.machine for trial in now}
        return super().got_worse([trial for trial in before if trial.machine in machines], now)

    def differs(self, before, now):
        """Student's test of the change within each kind, since kinds differ by more than a change would."""
        sign = 1 if self.at_least is None else -1
        old = self.values_in(before)
        if self.summarise is max and max(self.values_in(now)) > max(self.at_most, MAX_GROWTH_OF_LARGEST * max(old)):
            return True
        changes = []
        weights = []
        squares = 0
        freedom = -1
        for kind in {trial.kind for trial in now}:
            sides = [self.values_in(trial for trial in trials if trial.kind == kind) for trials in (before, now)]
            if all(sides):
                changes.append(sign * (fmean(sides[1]) - fmean(sides[0])))
                weights.append(1 / (1 / len(sides[0]) + 1 / len(sides[1])))
                squares += sum(pvariance(values) * len(values) for values in sides)
                freedom += len(sides[0]) + len(sides[1]) - 1
        if freedom < 1:
            return False
        worsening = numpy.average(changes, weights=weights)
        squares += numpy.dot(weights, (numpy.array(changes) - worsening) ** 2)
        chance = stats.t.isf(WORSE_BY_CHANCE, freedom) * math.sqrt(squares / freedom / sum(weights))
        return worsening > max(chance, MIN_WORSENING * abs(fmean(old)))


BROKE = Rate("broke", "Trials that ended in an error", at_most=0, is_promise=True)


def three_digits(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def markdown_table(header, rows):
    lines = ["| " + " | ".join(row) + " |" for row in [header, *rows]]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def table_of(benchmark, trials):
    figures = list(benchmark.FIGURES)
    if any(BROKE.values_in(trials)):
        figures.append(BROKE)
    parts = [markdown_table(["Figure", "Result", "Target"], [figure.row(trials) for figure in figures])]
    if hasattr(benchmark, "details"):
        parts.append(benchmark.details(trials))
    return "\n\n".join(parts)


def worse_figures(benchmark, before, now):
    return [figure for figure in [*benchmark.FIGURES, BROKE] if figure.got_worse(before, now)]
