"""Every patch of torch and of the process comes off again."""

import json
from functools import partial

from hypothesis import given, settings
from hypothesis import strategies as st
from support import job

from profiler.capture.probes.probe import Probe


def test_every_patch_is_made_and_undone():
    result = job("patches/undone")
    assert dict(map(json.loads, result.stdout.splitlines())) == {
        "in a window": sorted(
            [
                *("ProcessGroup", "Work", "emit_itt", "emit_nvtx", "profile", "record_function", "the model's class"),
                *("backward", "loader", "gc", "signals", "sigterm", "threads", "wakeup", "children"),
            ]
        ),
        "after stop": [],
        "under the launcher": ["Module", "Optimizer", "loader", "meta_path"],
        "after the launcher": [],
        "before an import": ["builtins", "meta_path"],
        "after it": [],
    }


@settings(max_examples=300)
@given(st.lists(st.tuples(st.sampled_from(["subscribe", "unsubscribe", "wrap", "unwrap"]), st.integers(0, 3))))
def test_subscribers_and_other_tools_come_and_go_in_any_order(actions):
    class Loader:
        def fetch(self):
            return []

    original, probe = Loader.fetch, Probe(lambda: Loader, "fetch")
    subscribed, found = {}, []

    def add_to_result(number, call):
        yield
        call.result.append(number)

    def unwrap():
        Loader.fetch = found.pop()

    for action, number in actions:
        if action == "subscribe" and number not in subscribed:
            subscribed[number] = probe.observe("Counting", partial(add_to_result, number))
            # Each is called once, through one wrapper of ours, whatever lies above or below it.
            assert sorted(Loader().fetch()) == sorted(subscribed)
        elif action == "unsubscribe" and number in subscribed:
            subscribed.pop(number)()
            assert number not in Loader().fetch()
        elif action == "wrap":
            found.append(Loader.fetch)
            Loader.fetch = lambda loader, inner=found[-1]: inner(loader)
        elif action == "unwrap" and found:
            unwrap()
    for unsubscribe in subscribed.values():
        unsubscribe()
    while found:
        unwrap()
    assert (Loader().fetch(), Loader.fetch) == ([], original)
