"""What ends a step under `profiler run` and `profiler compare --command`, which find the steps by themselves."""

from typing import Literal

StepEnd = Literal["optimizer", "backward", "forward", "generate"]
"""An optimizer's step, a backward pass, a top-level call of a model, or a whole call of `generate()`."""
StepChoice = Literal["auto", "optimizer", "backward", "forward", "generate"]
"""The value of `--step-on`."""
StepFound = Literal["none", "optimizer", "backward", "forward", "generate"]
"""What was taken for a step. It is `none` as long as the job has made none of these calls."""

STEP_ENDS: dict[StepChoice, str] = {
    "auto": "an optimizer's step, a backward pass or a call of a model",
    "optimizer": "an optimizer's step",
    "backward": "a backward pass",
    "forward": "a call of the model",
    "generate": "a whole call of generate()",
}


def describe_step(found: StepFound | None) -> str:
    """Return the sentence that says what was taken for a step. A script that calls step() itself needs none."""
    if found is None:
        return ""
    if found == "none":
        return "No step has been found."
    return f"Each step ends with {STEP_ENDS[found]}."
