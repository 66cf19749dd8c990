"""The monitor beside a real GPU, and beside the stand-in."""

import json

from support import job


def scenario(gpu, name):
    result = job("gpu/monitored", gpu, name, env={"TORCH_FR_BUFFER_SIZE": "2000"})
    return json.loads(result.stdout.splitlines()[-1])


def test_a_devices_collectives_are_seen_and_never_read_beside_a_graphs_capture(gpu):
    seen = scenario(gpu, "collectives")
    assert (seen["beside"], seen["recorders"] > 0) == ([], True)
    # The fake backend has a recorder and hooks from torch 2.15.
    assert seen["latest"] == seen["recorded"] == ["allreduce", "broadcast"] * seen["can_record"]


def test_only_the_jobs_thread_asks_the_allocator_and_the_watcher_asks_nvml(gpu):
    seen = scenario(gpu, "statistics")
    assert (seen["threads"], seen["peak"] > 0, bool(seen["clock"])) == (["MainThread"], True, gpu == "cuda")


def test_a_slow_backward_pass_has_the_line_on_autograds_thread(gpu):
    (where,) = scenario(gpu, "backward")
    assert where.endswith(" in slow_hook")
