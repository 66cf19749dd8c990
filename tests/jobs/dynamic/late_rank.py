"""Is handed a plan for steps that it has already passed."""

from pathlib import Path

from common import loop, make

from profiler.records.control import Plan, find_jobs

with make(top={"profile_type": "dynamic"}) as prof:
    loop(prof, 10)
    find_jobs(Path("out"))[0].propose(1, Plan(request_id="x", start_step=5, end_step=7, ranks="0"))
    while not prof.captures:
        loop(prof, 1)
assert prof.captures[0].state == "missed"
