"""Large traces, made by repeating a real one later in time."""

import re

_TIME = re.compile(rb'(?<="ts": )\d+')
_STEP = re.compile(rb"(?<=ProfilerStep#)\d+")


def repeat_trace(source, target, times):
    text = source.read_bytes()
    start, end = text.index(b"[", text.index(b'"traceEvents"')) + 1, text.rindex(b"]")
    target.parent.mkdir(exist_ok=True)
    with target.open("wb") as file:
        file.write(text[:start])
        for copy in range(times):
            events = _TIME.sub(lambda found, copy=copy: b"%d" % (int(found[0]) + copy * 10**7), text[start:end])
            file.write(
                b"," * (copy > 0) + _STEP.sub(lambda found, copy=copy: b"%d" % (int(found[0]) + copy * 100), events)
            )
        file.write(text[end:])
    return target
