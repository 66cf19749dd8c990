"""Takes captures while no worker can start and the publisher fails once."""

from common import loop, make, show

from profiler.capture import publishing


def cannot_start(*_):
    raise OSError("no more processes")


review, faults = publishing.Publisher._review, [1]
publishing.WorkerProcess = cannot_start
publishing.Publisher._review = lambda *arguments: 1 / 0 if faults and faults.pop() else review(*arguments)
with make(1, 2, every=4, repeat=3, top={"max_backlog_mb": 0.001}) as prof:
    for _ in range(3):
        loop(prof, 4), prof._session.driver.exporter.wait(60), prof._session.publisher.wait(60)
show(prof)
