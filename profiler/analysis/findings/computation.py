"""Computation that could be less or faster: slow kernels, activation checkpointing, and decoding a small batch.

analysis/rank/computation measures each kind of waste in a trace, with what each of its fixes would leave of each cause.
So the fixes here have no figures of their own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.causes import BETTER_KERNELS, COLUMN, COLUMNS, COMPUTE, columns, finding_id
from profiler.analysis.findings.costs import Cost
from profiler.analysis.findings.fixes import FIXES, Fix, define_fix
from profiler.analysis.findings.gains import LIKELY, OUTCOMES, Candidate, Change, Outcome
from profiler.analysis.findings.problem import Description, Evidence, Problem
from profiler.analysis.findings.wording import Wording, shortened
from profiler.analysis.model.graph import Scenario
from profiler.analysis.model.step_model import RankFacts, StepModel
from profiler.analysis.rank_summary import Decoding, Place, RankSummary, Recomputation
from profiler.common.units import counted, size

_COMMON_KINDS = ("channels_first", "copy", "gather")
"""Every model has some such kernels, so they count only from a larger share of the step."""

FUSED_ATTENTION = define_fix(
    "fused_attention",
    "Use torch.nn.functional.scaled_dot_product_attention(query, key, value). In transformers that is "
    'attn_implementation="sdpa", and in nn.MultiheadAttention need_weights=False.',
)
MIXED_PRECISION = define_fix(
    "mixed_precision",
    'Run the forward pass under torch.autocast("cuda", dtype=torch.bfloat16), or torch.float16 with a GradScaler on a '
    "GPU older than the A100.",
)
TF32 = define_fix(
    "tf32",
    'Call torch.set_float32_matmul_precision("high"), and leave torch.backends.cudnn.allow_tf32 on.',
)
CHANNELS_LAST = define_fix(
    "channels_last",
    "model.to(memory_format=torch.channels_last), and the same for each batch of images.",
)
PAD_SIZES = define_fix(
    "pad_sizes",
    "Pad its sizes, be they a width, a vocabulary or a sequence length, to multiples of 64.",
)
REMOVE_CHECKPOINTING = define_fix(
    "remove_checkpointing",
    "Turn activation checkpointing off: call the layers without checkpoint(), or call "
    "model.gradient_checkpointing_disable().",
)
CHECKPOINT_LESS = define_fix("checkpoint_less", "Checkpoint only as many layers as memory requires.")
CHECKPOINT_ONCE = define_fix(
    "checkpoint_once",
    "Remove the checkpoint() that lies inside another, so that each layer is recomputed once.",
)
LARGER_BATCH = define_fix("larger_batch", "Decode {batch} sequences at once.")

_KERNEL_CLAUSES = {
    "no_tensor_cores": "matmuls, convolutions or attention run in fp32 and leave the tensor cores unused, such as {}",
    "misaligned": "matmuls have sizes that do not suit the tensor cores, such as {}",
    "attention": "attention is computed in separate steps, with its whole matrix of scores in memory",
    "math_attention": "scaled_dot_product_attention falls back to computing in separate steps",
    "conversions": "kernels convert tensors between NCHW and NHWC around the convolutions",
    "channels_first": "convolutions, batch norms and pooling work on NCHW tensors, which is the slower layout",
    "gather": "kernels only gather data, and compute nothing, such as {}",
    "copy": "kernels only copy data, and compute nothing, such as {}",
}


@dataclass(kw_only=True)
class Waste(Cost):
    """One kind of waste inside the computation. `column` is its name among the symptoms of a rank's summary."""

    @property
    def trace(self) -> RankSummary:
        assert self.worst.trace is not None
        return self.worst.trace

    @classmethod
    def place_in(cls, rank: RankFacts, name: str) -> Place | None:
        places = rank.places.get(name)
        return places[0] if places else None

    def evidence(self, wording: Wording) -> list[str]:
        return []


def find_waste(model: StepModel, kind: type[Waste], name: str) -> Iterator[Candidate]:
    """Find the waste of this name. It gets the first of its fixes that is worth making."""
    recorded_us = np.array(
        [rank.symptom(name).time_us / rank.trace.measured_steps if rank.trace else 0 for rank in model.ranks]
    )
    index = int(recorded_us.argmax())
    worst = model.ranks[index]
    symptom = worst.symptom(name)
    fixes = [FIXES[saving.fix] for saving in symptom.savings if saving.fix in FIXES]
    while fixes:
        fix = fixes.pop(0)
        change = _change(model, name, fix)
        min_gain = thresholds.MIN_COMMON_SHARE if symptom.kind in _COMMON_KINDS else thresholds.MIN_GAIN
        min_gain = fix.min_gain or min_gain
        if fixes and model.gain(change(model.job, LIKELY)) < model.least_us(min_gain, spread_us=0):
            continue
        time_us = min(float(recorded_us[index]) * _speed_drift(model, index), model.step_us)
        id = finding_id(name)
        assert id is not None
        problem = kind(
            id=id,
            ranks=model.affected(recorded_us),
            share=model.share(time_us),
            fix=fix,
            time_us=time_us,
            place=kind.place_in(worst, name),
            worst=worst,
            column=name,
        )
        candidate = Candidate(problem, change, min_gain)
        if fixes:
            candidate.alternative = (fixes[0], _change(model, name, fixes[0]))
        yield candidate
        return


def _speed_drift(model: StepModel, index: int) -> float:
    """Return a rank's unrecorded computation over its recorded one. On a CPU the two can run at different speeds."""
    recorded_us = model.graph.means[index, columns(*COMPUTE)].sum()
    return float(model.mean(*COMPUTE)[index] / recorded_us) if recorded_us else 1.0


def _change(model: StepModel, name: str, fix: Fix) -> Change:
    factors = np.ones((len(OUTCOMES), len(model.ranks), len(COLUMNS)))
    for index, rank in enumerate(model.ranks):
        kept = next((saving.kept for saving in rank.symptom(name).savings if saving.fix == fix.id), {})
        for cause in kept.keys() & COLUMN.keys():
            factors[:, index, COLUMN[cause]] = kept[cause]

    launch_factors = (1.0, 1.0, 1.0)
    if not model.is_unrecorded:
        # In another tool's trace, the CPU is slower than it will be, and would seem to keep the GPU from going faster.
        launch_factors = (1.0, 1 - thresholds.USUAL_OVERHEAD, 1 - thresholds.MAX_OVERHEAD)

    def change(scenario: Scenario, outcome: Outcome) -> Scenario:
        # Shorter kernels take no less time to launch. Only those that no longer run do.
        launches = factors[outcome, :, COLUMN["small_ops"]] * launch_factors[outcome]
        issuing_us = np.minimum(scenario.issuing_us, model.job.issuing_us * launches)
        return replace(scenario.scaled(factors[outcome]), issuing_us=issuing_us)

    return change


@dataclass(kw_only=True)
class SlowKernels(Waste):
    def clause(self, wording: Wording) -> str:
        return _KERNEL_CLAUSES[self.symptom.kind or "no_tensor_cores"].format(shortened(self.symptom.culprit))

    def advice(self, wording: Wording) -> str:
        if self.symptom.kind != "math_attention":
            return super().advice(wording)
        needs = "16-bit inputs with a head size that is a multiple of 8" if self.worst.on_device else "equal head sizes"
        return f"Give it what its fused kernels need: four dimensions, {needs}, and a mask that needs no gradient."


def find_slow_kernels(model: StepModel) -> Iterator[Candidate]:
    for cause in BETTER_KERNELS:
        yield from find_waste(model, SlowKernels, cause)


@dataclass(kw_only=True)
class Recomputing(Waste):
    @property
    def recomputation(self) -> Recomputation:
        assert self.trace.recomputation is not None
        return self.trace.recomputation

    def clause(self, wording: Wording) -> str:
        clause = "activation checkpointing runs the forward pass again during the backward pass"
        if self.recomputation.repeated >= thresholds.MIN_SHARE_OF_CAUSE:
            clause += ", and for some layers twice"
        return clause

    def evidence(self, wording: Wording) -> list[str]:
        return [_room_for_activations(self.recomputation)]


def find_recomputation(model: StepModel) -> Iterator[Candidate]:
    return find_waste(model, Recomputing, "recomputation")


def note_on_recomputation(rank: RankSummary, wording: Wording) -> str | None:
    """Say what activation checkpointing takes, for a capture in which it is no finding."""
    symptom = rank.symptoms.get("recomputation")
    if not (rank.recomputation and symptom):
        return None
    time = wording.time_per_step(symptom.time_us / rank.measured_steps)
    return f"Activation checkpointing takes {time}. {_room_for_activations(rank.recomputation)}"


def _room_for_activations(recomputation: Recomputation) -> str:
    if recomputation.activation_bytes:
        needed = f"about {size(recomputation.activation_bytes)}"
    else:
        needed = "an amount that the trace does not show"
    if recomputation.spare_bytes is None:
        return f"Keeping those activations takes {needed}. Whether memory has room for them is not known."
    return f"Keeping those activations takes {needed}, and {size(recomputation.spare_bytes)} of memory is free."


@dataclass(kw_only=True)
class SmallBatch(Problem):
    """A larger batch makes no step shorter, so this has no gain. It gives more tokens a second."""

    decoding: Decoding
    bandwidth: float | None

    def describe(self, wording: Wording) -> Description:
        decoding = self.decoding
        what = f"memory bandwidth bounds decoding, which reads all weights for {counted(decoding.batch, 'token')}"
        share = f"Those matmuls take {decoding.share_of_decoding:.0%} of decoding."
        rate = f"They read {size(decoding.bytes_per_second)} a second"
        if self.bandwidth:
            rate += f", {decoding.bytes_per_second / self.bandwidth:.0%} of the bandwidth"
        return Description(f"{wording.on_ranks(self.ranks, what)}. {share}", [f"{rate}."])

    def advice(self, wording: Wording) -> str:
        return self.fix.advice.format(batch=self.decoding.larger_batch)

    def saving(self, wording: Wording) -> str:
        low, likely, high = self.decoding.speed_up
        speed_up = f"That gives about {likely:g} times the tokens a second ({low:g} to {high:g})."
        return f"{speed_up} No single request gets faster."


def find_small_batch(evidence: Evidence) -> Iterator[Problem]:
    model = evidence.model
    decoding_ranks = [trace.number for trace in evidence.traces if trace.decoding]
    for trace in evidence.traces:
        decoding = trace.decoding
        if not (model and decoding) or decoding.speed_up[0] <= 1:
            continue
        time_us = min(decoding.step_us, model.step_us)
        rates = trace.roofline.rates if trace.roofline else None
        yield SmallBatch(
            id="slow_matmul",
            ranks=decoding_ranks,
            share=model.share(time_us),
            fix=LARGER_BATCH,
            time_us=time_us,
            during="decode",
            decoding=decoding,
            bandwidth=rates.bytes_per_second if rates and rates.source in ("data_sheet", "measured") else None,
        )
        return
