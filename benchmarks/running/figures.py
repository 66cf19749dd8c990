"""What the trials of a benchmark add up to, and whether that is worse than before."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, median, variance

from scipy import stats

# A benchmark has up to 16 figures, and an unchanged product should seldom fail on any of them.
WORSE_BY_CHANCE = 0.005
# Two runs differ by more than the trials within one run do.
MIN_WORSENING = 0.1


@dataclass(frozen=True)
class Figure:
    key: str
    """Trials without this value do not count."""
    label: str
    at_least: float | None = None
    at_most: float | None = None
    """The target also says which way is worse. A figure without one is only shown."""

    def values_in(self, trials):
        return [trial.values[self.key] for trial in trials if self.key in trial.values]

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
        old = self.values_in(before)
        new = self.values_in(now)
        if not old or not new or not self.target():
            return False
        return self.differs(old, new, "greater" if self.at_least is None else "less")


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

    def differs(self, old, new, direction):
        failure = direction == "greater"
        if self.is_promise and failure in new and failure not in old:
            return True
        counts = [[sum(values), len(values) - sum(values)] for values in (new, old)]
        return stats.fisher_exact(counts, alternative=direction).pvalue < WORSE_BY_CHANCE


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

    def differs(self, old, new, direction):
        """Student's test, which needs three trials in all."""
        freedom = len(old) + len(new) - 2
        worsening = fmean(new) - fmean(old) if direction == "greater" else fmean(old) - fmean(new)
        if freedom < 1 or worsening <= MIN_WORSENING * abs(fmean(old)):
            return False
        pooled = sum(variance(values) * (len(values) - 1) for values in (old, new) if len(values) > 1) / freedom
        error = math.sqrt(pooled * (1 / len(old) + 1 / len(new)))
        return worsening > stats.t.isf(WORSE_BY_CHANCE, freedom) * error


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
