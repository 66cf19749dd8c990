"""Stops before its window three times, then starts after it."""

from common import loop, make

for steps in (3, 9, 10):
    with make(10, 12) as prof:
        loop(prof, steps)
    assert [capture.state for capture in prof.captures] == ["missed"]
make(10, 12).start(step=50)
