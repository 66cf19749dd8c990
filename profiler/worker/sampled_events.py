"""Make trace events of stack samples, so that viewers can show a capture in which torch has recorded nothing.

Each thread gets a track with the user's functions and the innermost call. A call lasts for as long as the samples in a
row that have it, so the edges are only as exact as the samples are dense.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import msgspec

from profiler.records.capture_notes import NO_STACK, Samples, Stacks
from profiler.records.manifest import Manifest
from profiler.trace.classify import STEP_PREFIX

_CAPTURE_RANGE = "Stack samples"
# Our tracks have numbers from here on, which Linux gives to no thread.
_STEPS_TRACK = 1 << 23
# Marks that touch can overlap once their times are floats, and torch-tb-profiler then reports an error.
_GAP_BETWEEN_MARKS_NS = 10
# With a thread for each request there can be thousands. The rest are in the samples, and so in the analysis.
_MAX_TRACKS = 256

_Event = dict[str, Any]


class _Call(NamedTuple):
    frame: int
    first_sample: int


def sampled_events(manifest: Manifest, base_ns: int) -> list[_Event]:
    """Return the events of a capture of samples alone, with times that count from `base_ns`."""
    samples = msgspec.json.decode(manifest.samples, type=Samples)
    # A sample stands for the time since the one before.
    edges_ns = [samples.began_ns + after_ns for after_ns in (0, *samples.after_ns)]

    def event(category: str, name: str, track: int, start_ns: int, end_ns: int) -> _Event:
        return noted_event(manifest, base_ns, category, name, start_ns, end_ns, track)

    if manifest.thread_steps:
        events = _step_marks(manifest, base_ns)
    else:
        events = [_track_name(manifest, _STEPS_TRACK, _CAPTURE_RANGE)]
        events.append(event("user_annotation", _CAPTURE_RANGE, _STEPS_TRACK, edges_ns[0], edges_ns[-1]))

    first_name = "The thread that began the capture" if manifest.thread_steps else "MainThread"
    threads = list(_stacks_by_thread(samples, first_name).items())[:_MAX_TRACKS]
    for track, (thread_name, stacks) in enumerate(threads, _STEPS_TRACK + 1):
        events.append(_track_name(manifest, track, thread_name))
        for call, end_sample in _calls(samples.stacks, stacks):
            frame = samples.stacks.frames[call.frame]
            name = f"{samples.stacks.files[frame.file]}({frame.line}): {frame.function}"
            events.append(event("python_function", name, track, edges_ns[call.first_sample], edges_ns[end_sample]))
    return events


def _step_marks(manifest: Manifest, base_ns: int) -> list[_Event]:
    """Return the marks of steps that several threads have made, on a track of their own."""
    events = [_track_name(manifest, _STEPS_TRACK, "Steps of all threads")]
    for step, start_ns, end_ns in manifest.thread_steps:
        name = f"{STEP_PREFIX}{step}"
        mark_end_ns = end_ns - _GAP_BETWEEN_MARKS_NS
        events.append(noted_event(manifest, base_ns, "user_annotation", name, start_ns, mark_end_ns, _STEPS_TRACK))
    return events


def noted_event(
    manifest: Manifest, base_ns: int, category: str, name: str, start_ns: int, end_ns: int, thread: int
) -> _Event:
    """Return a range of the job's process, given its times in Unix nanoseconds."""
    return {
        "ph": "X",
        "pid": manifest.process,
        "args": {},
        "cat": category,
        "name": name,
        "tid": thread,
        "ts": (start_ns - base_ns) / 1e3,
        "dur": max(end_ns - start_ns, 0) / 1e3,
    }


def _track_name(manifest: Manifest, track: int, name: str) -> _Event:
    return {"ph": "M", "name": "thread_name", "pid": manifest.process, "tid": track, "args": {"name": name}}


def _stacks_by_thread(samples: Samples, first_name: str) -> dict[str, dict[int, int]]:
    """Return each thread's stacks by the index of their sample, under the name of its track."""
    stacks: defaultdict[str, dict[int, int]] = defaultdict(dict)
    stacks[first_name] = dict(enumerate(samples.stack))
    for other in samples.other_threads:
        stacks[f"{other.name} ({other.thread:#x})"][other.sample] = other.stack
    return stacks


def _calls(stacks: Stacks, stack_at_sample: dict[int, int]) -> list[tuple[_Call, int]]:
    """Return one thread's calls, each with the first sample that no longer has it. A caller precedes what it calls."""
    ended = []
    running: list[_Call] = []
    # Every call ends after a sample that has no successor.
    for sample in sorted({*stack_at_sample, *(index + 1 for index in stack_at_sample)}):
        frames = _shown_frames(stacks, stack_at_sample.get(sample, NO_STACK))
        while [call.frame for call in running] != frames[: len(running)]:
            ended.append((running.pop(), sample))
        running += [_Call(frame, sample) for frame in frames[len(running) :]]
    return ended[::-1]


def _shown_frames(stacks: Stacks, innermost: int) -> list[int]:
    """Return the user's frames of a stack and its innermost one, outermost first."""
    frames = []
    frame = innermost
    while frame != NO_STACK:
        if frame == innermost or stacks.is_user_file[stacks.frames[frame].file]:
            frames.append(frame)
        frame = stacks.frames[frame].caller
    return frames[::-1]
