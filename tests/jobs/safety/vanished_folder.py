"""Deletes its output and staging folders while captures are on their way to it."""

import os
import shutil

from common import loop, make, show

from profiler.capture import publishing

spawn, vanish = publishing.WorkerProcess, []


def spawn_late(*arguments):
    if vanish and vanish.pop():
        shutil.rmtree("out"), shutil.rmtree("staging")
    return spawn(*arguments)


publishing.WorkerProcess = spawn_late

with make(top={"staging_path": "staging"}) as prof:  # before the export
    loop(prof, 3), shutil.rmtree("out"), loop(prof, 3)
assert os.path.exists(prof.captures[0].paths[0])
vanish.append(1)
with prof:  # between the export and the worker
    os.chdir(os.getcwd()), loop(prof, 6)
show(prof)
