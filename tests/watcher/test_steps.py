"""How the parser cuts the journal's entries into steps, for both the step figures and the wall clock."""

import numpy as np
from fake_job import THREAD, describe_job

from profiler.records.journal import BACKWARD, ENTRY, LOADER, PHASE_BEGINS, PHASE_ENDS, SAVE, STEP_BEGINS, TIMER
from profiler.watcher.steps import StepParser

NAMES = {LOADER: "loader", BACKWARD: "backward"}


def mark(step, time_ns, thread=THREAD):
    return (STEP_BEGINS, 0, step, thread, time_ns, 0, 0)


def parse(*readings):
    parser = StepParser(describe_job(began_ns=0), NAMES.__getitem__)
    for reading in readings:
        parser.add(np.array(reading, ENTRY))
    return parser.parse()


def test_one_parse_has_the_timers_and_the_spans_of_a_step_that_was_read_in_two_parts():
    parsed = parse(
        [(PHASE_BEGINS, BACKWARD, 0, THREAD, 10, 0, 0)],
        [(PHASE_ENDS, BACKWARD, 0, THREAD, 40, 0, 0), (TIMER, SAVE, 0, THREAD, 90, 20, 0), mark(1, 100)],
    )
    no_steps, (step,) = parsed.steps_by_reading
    assert no_steps == []
    assert (step.number, step.began_ns, step.end_ns, step.spans) == (0, 0, 100, {"save": [(70, 90)]})
    assert parsed.table.durations.tolist() == [100]
    assert parsed.table.timers == {"backward": {0: 30}}


def test_lost_or_swapped_marks_give_no_duration_and_leave_no_gap_on_the_wall_clock():
    parsed = parse([mark(1, 100), mark(5, 500), mark(6, 490), mark(7, 600)])
    (steps,) = parsed.steps_by_reading
    assert [(step.began_ns, step.end_ns) for step in steps] == [(0, 100), (100, 500), (500, 500), (500, 600)]
    assert parsed.table.steps.tolist() == [0, 6]


def test_a_step_lasts_from_the_same_threads_step_before():
    table = parse([mark(1, 100), mark(2, 130, thread=2), mark(3, 200), mark(4, 230, thread=2)]).table
    assert table.durations.tolist() == [100, 30, 100, 100]
    assert table.gaps.tolist() == [100, 30, 70, 30]
