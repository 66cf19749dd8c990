"""What a capture's answer says beside its findings: its first lines, its notes, and what it has not checked."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from profiler.analysis import thresholds
from profiler.analysis.findings.computation import note_on_recomputation
from profiler.analysis.findings.imbalance import Imbalance
from profiler.analysis.findings.padding import note_on_padding, padding_not_checked
from profiler.analysis.findings.problem import Problem
from profiler.analysis.findings.stragglers import Straggler
from profiler.analysis.findings.wording import (
    CAUSE_NAMES,
    MAX_NAME_LENGTH,
    Wording,
    agreeing,
    roughly,
    sentences,
    shortened,
)
from profiler.analysis.memory_notes import memory_not_checked
from profiler.analysis.model.step_model import StepModel, loader_kind
from profiler.analysis.pace import Weight
from profiler.analysis.rank_summary import Generation, RankSummary
from profiler.analysis.summary import CaptureSummary
from profiler.common.units import counted, duration, flop_rate, ranks_label
from profiler.records.step_on import describe_step

_NOTICEABLE_OVERHEAD = 0.05
"""From this share on, a difference between the recorded and the unrecorded step is worth a remark."""
_UNLIKE_STEPS = 1.5
"""Captured steps that differ from the run's by this factor may have done other work."""
_MOST = 0.5
"""A cause with a larger share is "most" of the step."""
_MIN_LISTED_SHARE = 0.1
"""A smaller part of a step gets no remark."""
_MAX_IDLE_OF_BUSY_GPU = 0.2
"""A GPU that idles for less of the time has work while the CPU is blocked."""
_MIN_JUDGED_RATIO = 0.25
"""With less judged computation than this for each unjudged second, the roofline says little."""
_NEARLY_ALL = 0.95
_MIN_COMPARED_OPERATORS = 3
"""With fewer, "the best rates seen" would only set an operator against itself."""
_MIN_FLOP_RATE = 1e9
"""A job that computes less in a second is not bound by its FLOPs, so their rate is not given."""
_MAX_LISTED_KINDS = 5
_MAX_LISTED_KERNELS = 3
_MAX_LISTED_UNJUDGED = 2
_LISTED_KERNEL_LENGTH = 60
_LISTED_UNJUDGED_LENGTH = 50


class StepKind(NamedTuple):
    """A server's steps of one kind: `prefill`, `decode` or `mixed`."""

    name: str
    steps: int
    mean_us: float
    shares: dict[str, float]
    """By cause."""

    def describe(self) -> str:
        steps = counted(self.steps, "step")
        return f"{self.name.capitalize()}: {steps} of {duration(self.mean_us)} ({_listed_shares(self.shares)})."


@dataclass
class Verdict:
    capture: CaptureSummary
    """It has its figures and findings already."""
    problems: list[Problem]
    model: StepModel
    rank: RankSummary
    """The one that has most of the critical path."""
    kinds: list[StepKind]
    wording: Wording
    weight: Weight | None
    """None unless the step time is that of a monitored run."""

    def text(self) -> str:
        """Return the answer's first lines."""
        if self.capture.critical_path:
            text = sentences(self._step_time(), self._best_step(), self._uncaptured_work(), *self._what_bounds_it())
            text = sentences(text, describe_step(self.capture.step_on))
        else:
            text = f"The {self.wording.unit} has no length, so nothing can be told."
        # Prefill and decoding differ too much for one mean, so each is told by itself.
        if self.rank.generation:
            return sentences(text, _describe_generation(self.rank.generation))
        if len(self.kinds) > 1:
            return sentences(text, "That is a mean over unlike steps.", *(kind.describe() for kind in self.kinds))
        return text

    def notes(self) -> list[str]:
        rank = self.rank
        reported = {finding.id for finding in self.capture.findings}
        lines = []
        if len(self.kinds) == 1 and not rank.generation:
            lines.append(self.kinds[0].describe())
        lines.append(self._idle_gpu())
        if not self._looks_inside_computation:
            lines.append(self._nearness_to_limit())
        lines.append(self._time_by_kind_of_kernel())
        lines += self._rate_of_computation()
        if "padding" not in reported:
            lines.append(note_on_padding(rank) or "")
        if "recomputation" not in reported:
            lines.append(note_on_recomputation(rank, self.wording) or "")
        if "host_sync" not in reported:
            lines.append(self._blocked_cpu())
        if rank.steps_from:
            how = "end where the optimizer steps" if rank.steps_from == "optimizer" else "are the work that repeats"
            lines.append(f"The trace has no usable step marks, so its steps {how}.")
        return [line for line in lines if line]

    def not_checked(self) -> list[str]:
        """Return what this capture cannot show. Each line completes "Not checked: ..."."""
        capture = self.capture
        first = capture.ranks[0]
        shares = dict(self._captured_shares)
        lines = []
        if self.weight and self.weight.factor * _UNLIKE_STEPS <= 1:
            lines.append(
                f"whether the run's other steps do the same work. The captured ones took {1 / self.weight.factor:.1f} "
                "times as long, so the findings' times and gains are scaled down."
            )
        if shares.get("compute", 0) > _MOST:
            lines += self._computation_not_checked()
        if self._may_outrun_workers():
            lines.append("whether the DataLoader's workers can feed a shorter step. Profile again after the fix.")
        if memory := memory_not_checked(capture.ranks):
            lines.append(memory)
        if first.is_part_of_a_step:
            lines.append("the rest of the step, which was not recorded.")
        if self.wording.unit == "step" and first.measured_steps == 1:
            lines.append("whether other steps are like this one. Capture five or more.")
        if not (self.model.is_unrecorded or self.weight) and shares.get("small_ops", 0) >= thresholds.MIN_COMMON_SHARE:
            lines.append(
                "how much recording slowed the CPU. Times and gains are for the recorded job, and may be too high."
            )
        return lines

    @property
    def _uncaptured_share(self) -> float:
        return self.weight.uncaptured_us / self.weight.step_us if self.weight else 0.0

    @property
    def _captured_shares(self) -> list[tuple[str, float]]:
        """Each cause's share of the captured steps, largest first."""
        shares = [(cause, share) for cause, share in self.capture.shares_by_cause if cause != "uncaptured"]
        total = max(1 - self._uncaptured_share, thresholds.TINY)
        return [(cause, share / total) for cause, share in shares]

    @property
    def _fixes(self) -> list[Problem]:
        """The problems that have a gain. A late rank and what explains it count as one."""
        return [problem for problem in self.problems if problem.gain.high_us and not problem.explains]

    @property
    def _has_time_problems(self) -> bool:
        return any(problem.id != "memory_growth" for problem in self.problems)

    @property
    def _looks_inside_computation(self) -> bool:
        """Whether the first lines describe the computation, as they do where it is largest and nothing was found."""
        shares = self._captured_shares
        return bool(shares) and shares[0][0] == "compute" and not self._has_time_problems

    def _step_time(self) -> str:
        subject = "A step" if self.wording.unit == "step" else f"The {self.wording.unit}"
        step_us = self.capture.reported_step_us
        if self.weight:
            return f"A step takes {duration(step_us)}, on average over the run."
        if self.capture.step_us - step_us > _NOTICEABLE_OVERHEAD * step_us:
            return f"{subject} takes {duration(step_us)} ({duration(self.capture.step_us)} while recording)."
        return f"{subject} takes {duration(step_us)}."

    def _uncaptured_work(self) -> str:
        if self._uncaptured_share < _MIN_LISTED_SHARE:
            return ""
        return f"The captured steps stand for only {1 - self._uncaptured_share:.0%} of it."

    def _best_step(self) -> str:
        if not self._fixes:
            return ""
        fixes = agreeing(len(self._fixes), "this fix", "these fixes")
        text = f"With {fixes} it would take about {roughly(self.capture.best_step_us or 0)}"
        if self._may_outrun_workers():
            text += ", if the DataLoader's workers keep up"
        return f"{text}."

    def _what_bounds_it(self) -> list[str]:
        """Say what sets the step's length, where the findings do not make that clear."""
        first_fix = self._fixes[0] if self._fixes else None
        if isinstance(first_fix, Straggler):
            late_cause = first_fix.cause
            why = f", because of {CAUSE_NAMES[late_cause]}" if late_cause and late_cause != "unknown" else ""
            return [f"The other ranks wait for {ranks_label(first_fix.ranks).lower()}{why}."]
        if isinstance(first_fix, Imbalance):
            return ["The ranks wait for each other in turn."]

        cause, share = self._captured_shares[0]
        whole = "it"
        largest_part = "Its largest part"
        if self._uncaptured_share >= _MIN_LISTED_SHARE:
            whole = "their time"
            largest_part = "Their largest part"
        if cause == "unknown":
            return [f"What {share:.0%} of {whole} goes to cannot be told."]
        if cause in ("python", "waiting") and all(rank.waits_for_requests for rank in self.capture.ranks):
            return [f"{share:.0%} of that is waiting for a request or other input. Capture a server under load."]
        if cause == "communication" and self.model.may_be_waiting:
            doubt = "whether that is transfer or waiting cannot be told"
            return [f"{share:.0%} of {whole} is communication, and {doubt}."]
        if first_fix:
            return []

        subject = f"Most of {whole}" if share > _MOST else largest_part
        largest = f"{subject} is {CAUSE_NAMES[cause]} ({share:.0%})."
        if self._has_time_problems:
            return [largest, "What the fixes below would take off a step is not known."]
        min_gain_us = self.model.least_us(thresholds.MIN_GAIN, spread_us=0) * (self.weight.factor if self.weight else 1)
        lines = [largest, f"No fix was found for it that would save {roughly(min_gain_us)} or more."]
        if self._looks_inside_computation:
            lines += [self._nearness_to_limit(), self._largest_kernels()]
        return lines

    def _may_outrun_workers(self) -> bool:
        """Whether the fixes may make the job wait for data. How fast workers can load is only seen while it waits."""
        capture = self.capture
        loaders = [loader_kind(rank) for rank in capture.ranks if "data_loading" in rank.symptoms]
        has_workers = any(loader not in ("no_workers", "no_data_loader") for loader in loaders)
        is_much_faster = (capture.best_step_us or 0) < (1 - thresholds.MIN_COMMON_SHARE) * capture.reported_step_us
        gets_more_workers = any(finding.fix == "loader_workers" for finding in capture.findings)
        return has_workers and is_much_faster and not gets_more_workers

    def _idle_gpu(self) -> str:
        device = self.rank.device
        idle_share = device.idle_us / (device.span_us or 1) if device else 0
        if idle_share < _MIN_LISTED_SHARE:
            return ""
        whose = f"Rank {self.rank.number}'s" if self.wording.has_ranks else "The"
        when = " while recording" if self.capture.unrecorded_step_us else ""
        return f"{whose} {self.wording.device} is idle {idle_share:.0%} of the time{when}, with no work to run."

    def _blocked_cpu(self) -> str:
        rank = self.rank
        blocked = rank.symptoms.get("host_sync")
        if blocked is None:
            return ""
        share = blocked.time_us / rank.measured_steps / max(self.capture.step_us, 1e-9)
        if share < _MIN_LISTED_SHARE:
            return ""
        call = blocked.culprit[:MAX_NAME_LENGTH]
        text = f"The CPU is blocked for {min(share, 1):.0%} of the {self.wording.unit}, mostly in {call}."
        if rank.device and rank.device.idle_us < _MAX_IDLE_OF_BUSY_GPU * rank.device.span_us:
            text += f" That costs little, since the {self.wording.device} has work meanwhile."
        return text

    def _nearness_to_limit(self) -> str:
        """Say how near the computation is to its roofline, or nothing if too little of it could be judged."""
        roofline = self.rank.roofline
        if roofline is None or roofline.judged_us <= _MIN_JUDGED_RATIO * roofline.unjudged_us:
            return ""
        is_best_seen = roofline.rates.source == "best_seen"
        if is_best_seen and len(roofline.operators) < _MIN_COMPARED_OPERATORS:
            return ""

        whole_us = roofline.judged_us + roofline.unjudged_us
        if roofline.judged_us > _NEARLY_ALL * whole_us:
            subject = "The computation"
        else:
            subject = f"The {roofline.judged_us / whole_us:.0%} of the computation that could be judged"
        limit = "the best rates seen" if is_best_seen else f"the limit of the {self._device_name}"
        nearness = f"{subject} runs at {roofline.least_us / roofline.judged_us:.0%} of {limit}"
        if self.rank.unrecorded_step_us and not self.rank.device:
            nearness += " while recording"
        bound = "compute" if roofline.compute_bound_us >= roofline.memory_bound_us else "memory"
        bound_share = max(roofline.compute_bound_us, roofline.memory_bound_us) / roofline.judged_us
        return f"{nearness}. {bound_share:.0%} of it is {bound}-bound."

    def _largest_kernels(self) -> str:
        times_us = Counter[str]()
        for kernel in self.rank.kernels:
            times_us[kernel.name] += round(kernel.step_us) if kernel.kind == "compute" else 0
        if not self.rank.device:
            for operator in self.rank.operators:
                times_us[operator.name] += 0 if operator.is_range else round(operator.step_self_host_us)
        largest = [
            f"{shortened(name, _LISTED_KERNEL_LENGTH)} ({duration(time_us)})"
            for name, time_us in times_us.most_common(_MAX_LISTED_KERNELS)
            if time_us
        ]
        noun = "kernels" if self.rank.device else "operators"
        return f"The largest {noun}: {', '.join(largest)}." if largest else ""

    def _time_by_kind_of_kernel(self) -> str:
        times_ns = Counter[str]()
        for kernel in self.rank.kernels:
            times_ns[kernel.category or kernel.kind] += round(kernel.step_us * 1e3)
        total_ns = times_ns.total()
        if not total_ns:
            return ""
        largest = times_ns.most_common(_MAX_LISTED_KINDS)
        shares = ", ".join(f"{kind} {time_ns / total_ns:.0%}" for kind, time_ns in largest if time_ns)
        return f"The {self.wording.device}'s time by kind of kernel: {shares}."

    def _rate_of_computation(self) -> list[str]:
        rank = self.rank
        if rank.roofline is None:
            return []
        lines = []
        if rank.roofline.rates.source == "architecture":
            lines.append(
                "This GPU is not in our table. Its rates are estimated from its cores, and its bandwidth is the best "
                "seen."
            )
        rate = (rank.roofline.model_flops or 0) / max(self.capture.reported_step_us, 1e-9) * 1e6
        if rate >= _MIN_FLOP_RATE:
            line = (
                f"{self.wording.subject([rank.number])} achieves {flop_rate(rate)} over the whole {self.wording.unit}"
            )
            if self.capture.mfu:
                peak = "dense 16-bit peak" if rank.device else "fp32 rate"
                line += f", an MFU of {self.capture.mfu:.1%} of the {peak} of the {self._device_name}"
            lines.append(f"{line}.")
        return lines

    def _computation_not_checked(self) -> list[str]:
        rank = self.rank
        lines = []
        if roofline := rank.roofline:
            whole_us = roofline.judged_us + roofline.unjudged_us
            if roofline.unjudged_us >= thresholds.MIN_COMMON_SHARE * whole_us:
                largest = roofline.unjudged[:_MAX_LISTED_UNJUDGED]
                names = ", ".join(shortened(name, _LISTED_UNJUDGED_LENGTH) for name, _ in largest)
                line = (
                    f"how near the limit {roofline.unjudged_us / whole_us:.0%} of the computation is, such as {names}."
                )
                lines.append(line if rank.shapes else f"{line} Capture with record_shapes: true.")
            if roofline.judged_us and roofline.rates.source == "best_seen":
                if rank.device:
                    device = self.wording.device
                    lines.append(f"the true rates of this {device}, which may be far higher. It is not in our table.")
                else:
                    lines.append(
                        "the true rates of this CPU, which may be far higher. `profiler doctor` measures them, for "
                        "later captures."
                    )
        if not rank.device:
            lines.append("whether bfloat16 would be faster on this CPU.")
        if padding := padding_not_checked(rank):
            lines.append(padding)
        return lines

    @property
    def _device_name(self) -> str:
        if not self.rank.device:
            return "CPU"
        return self.rank.device_name or self.wording.device


def who_holds_back(capture: CaptureSummary, is_matched: bool, may_be_chance: bool) -> str:
    """Say whether a rank holds the others back, or why that cannot be told."""
    blame = [finding.message for finding in capture.findings if finding.id in ("straggler", "imbalance")]
    if blame:
        return sentences(*blame)
    absent = capture.missing_ranks + [trace.rank for trace in capture.unreadable if trace.rank is not None]
    rank_count = len(capture.ranks)
    if not capture.critical_path:
        why = capture.verdict
    elif absent:
        why = f"There is no readable trace of {ranks_label(sorted(absent)).lower()}."
    elif rank_count < (capture.ranks[0].world_size or 1) or (rank_count == 1 and capture.ranks[0].collectives):
        why = "The job has other ranks, whose traces are not here."
    elif rank_count == 1:
        return "This job has one rank."
    elif not is_matched:
        why = "Too few collectives could be matched across ranks."
    elif may_be_chance:
        why = "One was late, but for so short a time that it may be chance."
    else:
        return "No rank holds the others back."
    return f"Whether a rank holds the others back cannot be told. {why}"


def _describe_generation(generation: Generation) -> str:
    prefill = "The capture holds no whole prefill."
    if generation.time_to_first_token_us is not None:
        time = duration(generation.time_to_first_token_us)
        prefill = f"Prefill: the first token takes {time} ({_listed_shares(generation.prefill_causes)})."
    decode = "The capture holds no decoding."
    if generation.time_per_token_us is not None:
        time = duration(generation.time_per_token_us)
        decode = f"Decode: each further token takes {time} ({_listed_shares(generation.decode_causes)})."
    tokens = counted(generation.tokens, "token")
    rate = f"While recording, that is {generation.tokens_per_second:,.1f} tokens a second, over {tokens}."
    return sentences(prefill, decode, rate)


def _listed_shares(shares: dict[str, float]) -> str:
    largest_first = sorted(shares.items(), key=lambda pair: -pair[1])
    listed = [(cause, share) for cause, share in largest_first if share >= _MIN_LISTED_SHARE]
    return ", ".join(f"{CAUSE_NAMES.get(cause, cause)} {share:.0%}" for cause, share in listed)
