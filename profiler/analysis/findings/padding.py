"""The model computes on the padding of a batch of texts.

capture/collectors/padding.py counts the real tokens in the job, and analysis/rank/computation/padding.py works out
which kernels would get shorter without the others.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from profiler.analysis import thresholds
from profiler.analysis.findings.computation import Waste, find_waste
from profiler.analysis.findings.fixes import define_fix
from profiler.analysis.findings.gains import Candidate
from profiler.analysis.findings.problem import Description
from profiler.analysis.findings.wording import Wording, at_place
from profiler.analysis.model.step_model import RankFacts, StepModel
from profiler.analysis.rank_summary import Place, RankSummary

_MIN_PACKING_GAIN = 0.3
"""Packing changes the data pipeline and the attention mask, and most batches of texts have a fifth to gain by it."""
_OPERATORS_ON_TEXT = ("aten::scaled_dot_product_attention", "aten::embedding")

PAD_TO_LONGEST = define_fix(
    "pad_to_longest",
    'Pad each batch only to its longest text: tokenizer(..., padding="longest"), or DataCollatorWithPadding.',
    min_gain=thresholds.MIN_COMMON_SHARE,
)
PACK_SEQUENCES = define_fix(
    "pack_sequences",
    "Pack several texts into each row, as DataCollatorWithFlattening does, or batch texts of similar length together.",
    min_gain=_MIN_PACKING_GAIN,
)


@dataclass(kw_only=True)
class Padding(Waste):
    @classmethod
    def place_in(cls, rank: RankFacts, name: str) -> Place | None:
        """Return the line that gave the mask to the model, since the kernels are everywhere."""
        if rank.trace and rank.trace.masks:
            mask = rank.trace.masks[0]
            return Place.of_line(mask.where, mask.location)
        return super().place_in(rank, name)

    def describe(self, wording: Wording) -> Description:
        widest = max(mask.width for mask in self.trace.masks)
        longest = max(mask.longest for mask in self.trace.masks)
        what = f"{_padding_share(self.trace):.0%} of the tokens that the model computes on are padding"
        return Description(
            f"{wording.on_ranks(self.ranks, what)}{at_place(self.place)}.",
            [f"Batches are up to {widest:,} tokens wide, and the longest text has {longest:,}."],
        )


def find_padding(model: StepModel) -> Iterator[Candidate]:
    return find_waste(model, Padding, "padding")


def note_on_padding(rank: RankSummary) -> str | None:
    """Say how much padding there is, for a capture in which it is no finding."""
    if rank.masks and _padding_share(rank) > 0:
        return f"{_padding_share(rank):.0%} of the tokens are padding."
    return None


def padding_not_checked(rank: RankSummary) -> str | None:
    """Complete "Not checked: ..." for a model of texts whose masks were not seen."""
    works_on_text = (
        any(kernel.category == "attention" for kernel in rank.kernels)
        or any(operator.name in _OPERATORS_ON_TEXT for operator in rank.operators)
        or "attention" in rank.symptoms
    )
    if rank.masks or not works_on_text:
        return None
    line = "padding, since no attention mask of two dimensions could be read."
    if rank.run:
        line += " Give attach() the model that takes it, or its compiled form."
    return line


def _padding_share(rank: RankSummary) -> float:
    return 1 - sum(mask.real for mask in rank.masks) / sum(mask.rows * mask.width for mask in rank.masks)
