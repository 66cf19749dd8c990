"""py-spy samples a job from outside, so it is the judge of where the job's time goes."""

import re
import sys
from pathlib import Path
from typing import NamedTuple

_FRAME = re.compile(r"(.*) \((.*):(\d+)\)")


class Frame(NamedTuple):
    function: str
    file: str
    line: int


class Stack(NamedTuple):
    frames: list[Frame]
    """Outermost first."""
    samples: int

    def has_function(self, name):
        return any(frame.function.rpartition(".")[2] == name for frame in self.frames)


def spy_command(output, with_waits=True):
    """A wait takes a job's time like anything else, so threads that wait are sampled too."""
    spy = Path(sys.executable).with_name("py-spy")
    return [
        spy,
        "record",
        "--full-filenames",
        "--format=raw",
        f"--output={output}",
        *(["--idle"] if with_waits else []),
    ]


def read_stacks(path):
    stacks = []
    for line in path.read_text(errors="replace").splitlines():
        text, _, samples = line.rpartition(" ")
        parts = filter(None, map(_FRAME.fullmatch, text.split(";")))
        stacks.append(Stack([Frame(part[1], part[2], int(part[3])) for part in parts], int(samples)))
    return stacks
