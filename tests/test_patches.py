"""Every patch of torch and of the process comes off again."""

import json

from support import job

from profiler.capture.torch_compat.patch import patch


def test_every_patch_is_made_and_undone():
    result = job("patches/undone")
    assert dict(map(json.loads, result.stdout.splitlines())) == {
        "in a window": sorted(
            [
                *("ProcessGroup", "Work", "emit_itt", "emit_nvtx", "profile", "record_function"),
                *("backward", "loader", "gc", "hooks", "signals", "sigterm", "threads", "wakeup", "worker loop"),
            ]
        ),
        "after stop": [],
        "under the launcher": ["Optimizer", "global hooks", "loader"],
        "after the launcher": [],
        "before an import": ["builtins", "meta_path"],
        "after it": [],
    }


def test_a_patch_that_someone_made_over_ours_stays():
    class Patched:
        method = "original"

    undo = patch(Patched, "method", "ours")
    Patched.method = "theirs"
    undo()
    assert Patched.method == "theirs"
