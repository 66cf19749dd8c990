"""What to tell someone who has written a key that we do not have."""

import dataclasses
import difflib
from collections.abc import Collection
from typing import get_type_hints

from profiler.config.interpolation import KeyPath
from profiler.errors import ConfigError

SCHEDULE_REMEDY = (
    "Our window is given in global steps, under static_param: start_step is the first recorded step (wait + warmup), "
    "end_step is start_step + active, and warmup_steps come before it. `every` and `repeat` repeat it."
)
SCHEDULE_KEYS = ("wait", "active", "skip_first", "wait_steps", "active_steps", "profiler_active", "profiler_warmup")
# The names that torch.profiler, Lightning, torchtune, torchtitan and Megatron have for our keys.
_OTHER_NAMES = {
    "enable": ("enabled", "enable_profiling"),
    "ranks": ("profile_ranks",),
    "static_param.start_step": ("profile_step_start",),
    "static_param.end_step": ("profile_step_end",),
    "static_param.every": ("profile_freq",),
    "static_param.repeat": ("num_cycles",),
    "static_param.save_path": ("output_dir", "dirpath", "trace_dir", "save_traces_folder", "on_trace_ready"),
    "static_param.with_cpu": ("activities", "cpu"),
    "static_param.with_memory": ("profile_memory",),
    "static_param.record_shapes": ("with_flops",),
    "static_param.with_stack": ("with_modules",),
}


def closest(word: str, known: Collection[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(word.lower().replace("-", "_"), known, 1, cutoff)), None)


def pointer_for(key: str) -> str | None:
    """Which of our keys to use for one of another profiler's."""
    if key in (*SCHEDULE_KEYS, "schedule", "warmup"):
        return SCHEDULE_REMEDY
    return next((f"Our name for it is {ours}." for ours, theirs in _OTHER_NAMES.items() if key in theirs), None)


def unknown_key(schema: type, at: KeyPath) -> ConfigError:
    key, hints = at[-1], get_type_hints(schema)
    homes = [name for name, hint in hints.items() if dataclasses.is_dataclass(hint) and key in get_type_hints(hint)]
    is_about_captures = "static_param" in (*hints, *at)
    if homes:
        remedy = f"Move it under {homes[0]}."
    elif is_about_captures and (pointer := pointer_for(key)):
        remedy = pointer
    elif suggestion := closest(key, hints):
        remedy = f"Did you mean {suggestion}?"
    else:
        remedy = f"The keys here are {', '.join(hints)}."
    return ConfigError(f"Unknown key {'.'.join(at)[:100]!r}. {remedy}")
