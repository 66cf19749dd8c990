"""The model of the step, on jobs that are worked out so that their answers are known."""

import copy
import json
import shutil
import tempfile
from pathlib import Path

import msgspec
import pytest
from built_traces import event, launch, step, write
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, cli

from benchmarks.simulated_jobs import collective, simulate, three_dimensional, work, write_traces
from profiler import analyse
from profiler.analysis.combine import combine_ranks
from profiler.analysis.loading.migrations import upgrade_rank_summary


def capture_of(programs, shifts=None):
    with tempfile.TemporaryDirectory() as folder:
        return analyse(write_traces(folder, simulate(programs), shifts), processes=1).captures[0]


def blamed(capture):
    return [(finding.id, finding.ranks) for finding in capture.findings]


def about(gain_us):
    """A fix is taken to leave a few percent of what it addresses."""
    return pytest.approx(gain_us, rel=0.06)


def path_of(capture):
    return {part.cause: part.time_us for part in capture.critical_path}


def data_parallel(groups, actions, transfer=1000, steps=4, **call):
    def program(rank, number, group):
        return [[*actions(rank, at), collective(str(number), group, transfer, **call)] for at in range(steps)]

    by_rank = {rank: program(rank, number, group) for number, group in enumerate(groups) for rank in group}
    return [by_rank[rank] for rank in sorted(by_rank)]


def test_the_gain_is_what_the_next_slowest_chain_allows():
    def actions(rank, _):
        return [work("data_loading", 60_000 * (rank == 1) + 1), work("compute", 55_000 if rank == 2 else 40_000)]

    capture = capture_of(data_parallel([range(4)], actions))
    assert sorted(blamed(capture)) == [("data_loading", [1]), ("straggler", [1])]
    assert [finding.gain_us for finding in capture.findings] == pytest.approx([45_000] * 2, abs=2)
    assert path_of(capture) == {"data_loading": 60_001, "compute": 40_000, "communication": 1000}
    assert capture.verdict.startswith("A step takes 101 ms. With this fix it would take about 56 ms.")
    assert "rank 1" in capture.verdict and "data loading" in capture.verdict


def test_only_the_root_of_a_chain_of_waits_is_blamed():
    capture = capture_of(three_dimensional(2, 1, 2, lambda rank, _: [work("python", 9000)] * (rank == 2)))
    assert blamed(capture) == [("straggler", [2]), ("python", [2])]
    assert next(part.ranks for part in capture.critical_path if part.cause == "python") == [2]


def test_separate_groups_are_not_set_against_each_other():
    capture = capture_of(
        data_parallel([(0, 1), (2, 3)], lambda rank, _: [work("compute", (40_000, 40_000, 50_000, 90_000)[rank])])
    )
    assert blamed(capture) == [("straggler", [3])]
    assert capture.findings[0].gain_us == about(40_000)


def test_a_heavy_stage_is_told_apart_from_the_bubble():
    even = capture_of(three_dimensional(1, 4, 1, lambda *_: []))
    assert blamed(even) == [("bubble", [0, 1, 2, 3])]
    assert even.findings[0].share == pytest.approx(3 / 7, abs=0.02)

    def with_layers(layers):
        programs = three_dimensional(1, 4, 2, lambda *_: [])
        for rank, steps in enumerate(programs):
            steps[:] = [
                [work(one[1], one[2] * layers[rank % 4]) if one[0] == "work" else one for one in own] for own in steps
            ]
        return capture_of(programs)

    heavy = with_layers([1, 1, 5, 1])
    assert blamed(heavy)[0] == ("straggler", [2, 6]) and "heavy pipeline stage" in heavy.findings[0].message
    # The layers that it loses go to the other stages.
    moved = with_layers([2, 2, 2, 2])
    assert heavy.findings[0].fix == "move_layers"
    assert heavy.findings[0].gain_low_us < heavy.step_us - moved.step_us < heavy.findings[0].gain_high_us
    assert heavy.findings[0].gain_high_us < heavy.step_us - even.step_us
    assert "communication" not in dict(blamed(heavy))


def test_a_moving_straggler_is_imbalance():
    capture = capture_of(
        data_parallel([range(4)], lambda rank, at: [work("compute", 100_000 if rank == at else 20_000)])
    )
    assert blamed(capture) == [("imbalance", [0, 1, 2, 3])]
    assert capture.findings[0].gain_us == about(60_000)


@pytest.mark.parametrize(
    ("is_late", "expected"), [(lambda rank, _: rank, 60_000), (lambda rank, at: rank == at % 2, 30_000)]
)
def test_the_gain_depends_on_where_in_the_step_a_rank_is_late(is_late, expected):
    def actions(*at):
        return [work("compute", 1000 + 60_000 * is_late(*at)), collective("0", (0, 1), 100), work("compute", 80_000)]

    assert capture_of(data_parallel([range(2)], actions)).findings[0].gain_us == about(expected)


def test_stages_that_are_late_in_turn_are_no_bubble():
    programs = three_dimensional(1, 2, 1, lambda *_: [], steps=4, microbatches=16)
    for rank, steps in enumerate(programs):
        for actions in steps[rank::2]:
            actions.insert(0, work("compute", 200_000))
    assert blamed(capture_of(programs)) == [("imbalance", [0, 1])]


def test_two_faults_that_hide_each_other_are_both_told():
    capture = capture_of(
        data_parallel(
            [range(2)], lambda rank, _: [work(("data_loading", "python")[rank], 50_000), work("compute", 50_000)]
        )
    )
    assert sorted(blamed(capture)) == [("data_loading", [0]), ("python", [1])]
    assert all(finding.gain_us == 0 and "with the other fixes" in finding.saving for finding in capture.findings)
    assert capture.best_step_us == about(51_000)


@pytest.mark.parametrize(
    ("name", "calls", "fix"), [("all_to_all", 1, "overlap_communication"), ("all_reduce", 400, "bucket_collectives")]
)
def test_the_fix_fits_the_collective(name, calls, fix):
    actions = [work("compute", 40_000), *[collective("0", (0, 1), 40_000 // calls, name)] * calls]
    (finding,) = capture_of([[actions] * 2] * 2).findings
    assert (finding.id, finding.fix, finding.share) == ("communication", fix, pytest.approx(0.5))
    assert 0 < finding.gain_low_us < finding.gain_us < 40_000


def test_a_slow_link_and_bus_bandwidth():
    groups = [(0, 1, 2, 3), (4, 5, 6, 7)]
    programs = [
        [[work("compute", 40_000), collective(str(group), group, 30_000 if 4 in group else 2000)]] * 3
        for group in groups
        for _ in group
    ]
    capture = capture_of(programs)
    assert (
        blamed(capture) == [("communication", [4, 5, 6, 7])] and "slower than its peers" in capture.findings[0].message
    )
    assert capture.findings[0].gain_us == about(28_000)
    assert capture.ranks[0].collectives[0].bus_bytes_per_second == pytest.approx(4000 / 0.002 * 2 * 3 / 4)


@pytest.mark.parametrize("change", ["size", "time"])
def test_calls_that_disagree_are_not_paired(change):
    events = simulate(data_parallel([range(2)], lambda *_: [work("compute", 40_000)], name="all_to_all"))
    call = next(one for one in events[1] if one["name"] == "gloo:all_to_all")
    call["args"]["In msg nelems"] *= 1000 if change == "size" else 1
    call["ts"] -= 20_000 * (change == "time")
    (capture,) = analyse(write_traces("job", events)).captures
    assert [call.wait_us for call in capture.ranks[0].collectives] == [None, 0, 0, 0]
    assert "sizes or times disagree" in capture.warnings[0]


def test_with_a_rank_missing_a_wait_is_not_called_transfer():
    write_traces(
        "job", simulate(data_parallel([range(3)], lambda rank, _: [work("compute", 90_000 if rank == 2 else 40_000)]))
    )
    Path("job/rank00002.pt.trace.json").unlink()
    (finding,) = analyse("job").captures[0].findings
    assert "cannot be told" in finding.message and finding.advice.startswith("Capture all ranks")


@st.composite
def jobs(draw):
    shape = draw(st.tuples(st.integers(1, 2), st.integers(1, 2), st.integers(1, 2)))
    ranks = shape[0] * shape[1] * shape[2]
    # Lengths that never tie, so that there is one critical path.
    lengths = draw(st.permutations([1009 + 997 * at + at * at for at in range(24)]))
    causes = draw(
        st.lists(st.sampled_from(["compute", "python", "data_loading", "gc_pause"]), min_size=ranks, max_size=ranks)
    )
    programs = three_dimensional(*shape, lambda rank, at: [work(causes[rank], lengths[rank * 3 + at])], microbatches=2)
    shifts = draw(st.lists(st.integers(0, 10**9), min_size=ranks, max_size=ranks))
    return programs, shifts, draw(st.permutations(range(ranks)))


def renumbered(programs, numbers):
    def renumber(action):
        return (
            action
            if action[0] == "work"
            else (action[0], (action[1][0], tuple(numbers[rank] for rank in action[1][1])), *action[2:])
        )

    return [
        [list(map(renumber, actions)) for actions in programs[numbers.index(rank)]] for rank in range(len(programs))
    ]


@settings(max_examples=40)
@given(jobs())
def test_parts_add_up_gains_are_bounded_and_neither_numbers_nor_clocks_matter(job):
    programs, shifts, numbers = job
    capture, other = capture_of(programs), capture_of(renumbered(programs, numbers), shifts)
    assert sum(path_of(capture).values()) == pytest.approx(capture.step_us, abs=0.02)
    assert all(0 <= one.gain_low_us <= one.gain_us <= one.gain_high_us <= capture.step_us for one in capture.findings)
    assert (
        sum(one.gain_us for one in capture.findings if not one.explains) <= capture.step_us - capture.best_step_us + 1
    )
    assert (other.step_us, path_of(other)) == (pytest.approx(capture.step_us), pytest.approx(path_of(capture), abs=1))
    assert {(one.id, *one.ranks): one.gain_us for one in other.findings} == pytest.approx(
        {(one.id, *sorted(numbers[rank] for rank in one.ranks)): one.gain_us for one in capture.findings}, abs=1
    )


def test_combining_changes_none_of_its_input():
    write_traces("job", simulate(data_parallel([range(2)], lambda rank, _: [work("compute", 40_000 * (rank + 1))])))
    ranks = [analyse(path).captures[0].ranks[0] for path in sorted(Path("job").iterdir())]
    before = copy.deepcopy(ranks)
    assert combine_ranks("job", ranks).ranks[0].wait_us == 40_000
    assert ranks == before


def test_missing_events_give_unknown_time_and_no_guess():
    operators = [event("aten::mm", at * 10_000, 10_000, **{"Ev Idx": at}) for at in range(10)]
    (capture,) = analyse(write("t.json", [step(1, 0, 100_000), *operators[:2], *operators[8:]])).captures
    assert (path_of(capture), capture.findings) == ({"unknown": 60_000, "compute": 40_000}, [])
    assert "cannot be told" in capture.verdict and "events are missing" in capture.warnings[0]
    launches = [launch("aten::mm", 100 + at * 20, "gemm", 200 + at * 10_000, 10_000) for at in range(10)]
    kept = [one for at, three in enumerate(launches) for one in three[: 2 + (at < 3)]]
    (capture,) = analyse(write("t.json", [step(1, 100, 100_000), *kept])).captures
    assert path_of(capture)["unknown"] == pytest.approx(70_000, abs=200) and not capture.findings


def test_a_summary_opens_without_its_trace_whichever_release_wrote_it():
    shutil.copytree(ROOT / "tests" / "stored" / "1" / "saved", "saved")
    next(Path("saved").rglob("*.gz")).unlink()
    (capture,) = json.loads(cli("analyse", "saved", "--json", "--export-type", "text").stdout)["captures"]
    assert capture["ranks"][0]["host"] == "node0" and "earlier release" in capture["warnings"][0]
    assert sum(part["time_us"] for part in capture["critical_path"]) == pytest.approx(capture["step_us"], abs=0.01)
    write_traces(
        "job",
        simulate(
            data_parallel(
                [range(2)], lambda rank, _: [work("data_loading", 50_000 * rank + 1), work("compute", 40_000)]
            )
        ),
    )
    ranks = [msgspec.structs.replace(rank, skeleton=None) for rank in analyse("job").captures[0].ranks]
    for rank in ranks:
        upgrade_rank_summary(rank)
    assert sorted(blamed(combine_ranks("job", ranks))) == [("data_loading", [1]), ("straggler", [1])]


def test_most_ranks_may_be_the_slow_ones():
    capture = capture_of(data_parallel([range(8)], lambda rank, _: [work("compute", 100_000 if rank > 2 else 50_000)]))
    assert blamed(capture) == [("straggler", [3, 4, 5, 6, 7])]


def test_stragglers_with_different_causes_are_told_apart():
    def actions(rank, _):
        return [work("data_loading", 30_000 * (rank == 1) + 1), work("compute", 80_000 if rank == 2 else 50_000)]

    capture = capture_of(data_parallel([range(4)], actions))
    found = [one for one in capture.findings if one.id == "straggler"]
    assert sorted((one.ranks, one.cause) for one in found) == [([1], "data_loading"), ([2], "forward")]
    assert all(one.gain_us < 5 for one in found) and capture.best_step_us == about(51_000)


def test_two_ranks_that_are_late_together_in_half_of_the_steps():
    def actions(rank, at):
        return [work("compute", 50_000), work("python", 1 + 30_000 * (rank in (1, 2) and at % 2))]

    capture = capture_of(data_parallel([range(4)], actions, steps=6))
    assert blamed(capture) == [("straggler", [1, 2]), ("python", [1, 2])]
    assert capture.findings[0].gain_us == pytest.approx(15_000, rel=0.1)


def test_a_single_stall_is_not_called_a_habit():
    programs = data_parallel(
        [range(2)], lambda *at: [work("compute", 50_000), work("python", 300_000 * (at == (1, 2)))]
    )
    straggler = next(one for one in capture_of(programs).findings if one.id == "straggler")
    assert "Rank 1 held back the others in 1 of 4 steps (2), by up to 300 ms." in straggler.message


def test_groups_that_a_trace_does_not_name_are_worked_out():
    events = simulate(three_dimensional(2, 1, 2, lambda rank, _: [work("python", 9000)] * (rank == 2)))
    for rank, own in enumerate(events):
        for one in own:
            one["args"] = {key: value for key, value in one["args"].items() if not key.startswith("Process Group")}
        groups = [[0, 1, 2, 3], [rank // 2 * 2, rank // 2 * 2 + 1], [rank % 2, rank % 2 + 2]]
        info = {"rank": rank, "world_size": 4, "pg_config": [{"pg_name": str(one), "ranks": one} for one in groups]}
        write(f"job/rank{rank}.json", own, distributedInfo=info)
    (capture,) = analyse("job").captures
    assert sorted(blamed(capture)) == [("python", [2]), ("straggler", [2])]
    assert all(call.wait_us is not None for rank in capture.ranks for call in rank.collectives)
    assert "do not say which" in capture.warnings[0]
