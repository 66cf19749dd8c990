"""Set our costliest lines for a workload of the `field` benchmark against py-spy's samples of the same loop.

A place is a file with either a line of the workload's own, or the function of a library's part.
"""

from collections import Counter
from pathlib import PurePath

# Two shares that differ by less than this are equal, as far as samples can tell.
EQUAL_SHARES = 0.05
_COMPARED_PLACES = 3
# This program sends a server its requests, and is not the job.
_CLIENTS = "clients.py"


def our_places(lines):
    """Return the share of each line. Where we name a library's parts below it, those take their shares from it."""
    shares = Counter()
    for line in lines:
        location = line.location
        shares[PurePath(location.file).name, location.line or location.function] += line.share
        for part in line.parts:
            shares[PurePath(location.file).name, location.line] -= part.share
            shares[_function_place(part.location.file, part.location.function)] += part.share
    return +shares


def named_parts(lines):
    """Return each part that we name, with its line. A library's function that is a line by itself has None."""
    parts = set()
    for line in lines:
        file = PurePath(line.location.file).name
        if line.location.line is None:
            parts.add((None, (file, line.location.function)))
        for part in line.parts:
            parts.add(((file, line.location.line), _function_place(part.location.file, part.location.function)))
    return parts


def spied_places(stacks, script, first_line, parts, is_server=False):
    """A sample goes to the workload's innermost line, or to the innermost of the `parts` that we name below that."""
    samples = Counter()
    for stack in stacks:
        frames = stack.frames
        own_depths = [depth for depth, frame in enumerate(frames) if _is_own(frame.file, script)]
        # A server's threads also work outside its own lines. Other jobs' threads without any only wait.
        if not (own_depths or is_server) or not _is_in_loop(frames, own_depths, script, first_line):
            continue
        line = None
        if own_depths:
            line = (PurePath(frames[own_depths[-1]].file).name, frames[own_depths[-1]].line)
        place = line
        for frame in frames[max(own_depths, default=-1) + 1 :]:
            function = _function_place(frame.file, frame.function.rpartition(".")[2])
            if (line, function) in parts:
                place = function
                # A forward pass that is run again, or an optimizer in a hook, is part of the backward pass.
                if function[1] == "backward" and "autograd" in frame.file:
                    break
        samples[place] += stack.samples
    return Counter({place: count / samples.total() for place, count in samples.items() if place})


def judge_lines(ours, theirs):
    if not ours or not theirs:
        return {"lines": 0.0, "top line": False, "three lines": False}
    costliest = ours.most_common(_COMPARED_PLACES)
    has_top_line = theirs[costliest[0][0]] >= max(theirs.values()) - EQUAL_SHARES
    are_shares_equal = all(abs(share - theirs[place]) <= EQUAL_SHARES for place, share in costliest)
    return {
        "lines": 100 * (ours & theirs).total(),
        "top line": has_top_line,
        "three lines": has_top_line and are_shares_equal,
    }


def costliest_text(shares):
    costliest = shares.most_common(_COMPARED_PLACES)
    return ", ".join(f"{file}:{place} {share:.0%}" for (file, place), share in costliest) or "none"


def _function_place(file, function):
    return PurePath(file).name, function


def _is_own(file, script):
    """The workload's files lie in one folder. A script that is started by its name has no folder in its path."""
    return file == script.name or PurePath(file).parent == script.parent


def _is_in_loop(frames, own_depths, script, first_line):
    """Return whether a stack is the job's, after its set-up."""
    if not frames or any(frame.file.startswith("<frozen importlib") or _CLIENTS in frame.file for frame in frames):
        return False
    if not own_depths:
        return frames[0].function == "_bootstrap"
    outermost = frames[own_depths[0]]
    is_script = PurePath(outermost.file).name == script.name and outermost.function == "<module>"
    return not is_script or outermost.line >= first_line
