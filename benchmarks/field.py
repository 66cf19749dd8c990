"""Loops that others wrote, with nothing planted: is `profiler run` harmless to them, and is its answer true?"""

import importlib.util
import random
import re
from statistics import geometric_mean, median

from benchmarks.field_launches import Launch, race
from benchmarks.field_lines import costliest_text, judge_lines, named_parts, our_places, spied_places
from benchmarks.field_workloads import ASKS_FOR_NO_CHANGE, WORKLOADS, does_not_apply, edited
from benchmarks.py_spy import read_stacks, spy_command
from benchmarks.running.figures import Median, Rate, markdown_table
from profiler import analyse

MINUTES = 20
KINDS = dict.fromkeys(WORKLOADS, 1)
FIGURES = [
    Rate("same", "The results and the exit status are the same", at_least=1, is_promise=True),
    # That is 3% of a job of one minute. These jobs are shorter, and nearly all that we add is paid once.
    Median("added seconds", "The time that we add", at_most=1.8, unit=" s"),
    Median("added memory", "The memory that we add, at most", at_most=300, unit=" MB", summarise=max),
    Rate("step count", "We count the steps that the library counts", at_least=1),
    Rate("step time", "The step time that we tell is within a quarter of the loop's", at_least=1),
    Rate("top line", "Our costliest line is py-spy's", at_least=0.9),
    Rate("three lines", "So it is, and our three costliest are within 5 points of py-spy's shares", at_least=0.9),
    Median("lines", "The time that we and py-spy put at the same lines", at_least=80, unit="%"),
    Rate("true", "No statement is known to be false", at_least=1),
    Rate("has advice", "There is advice"),
    Rate("misapplied", "Some of it does not apply to the job", at_most=0),
    Rate("harmful", "Following it breaks the job, or makes it more than 5% slower", at_most=0),
    Median("gain", "Times as fast after following it, as a geometric mean", at_least=1.5, summarise=geometric_mean),
]
STEP_COUNT_TOLERANCE = 0.02
STEP_TIME_TOLERANCE = 1.25
WALL_CLOCK_TOLERANCE = 0.05
# No workload has any of these.
NEVER_TRUE = ("hang", "lost_work", "out_of_memory", "straggler", "worker_killed")
SLOWER = 1.05


def judge_harm(plain, profiled, spied):
    values = {
        "plain seconds": plain.seconds,
        "added seconds": profiled.seconds - plain.seconds,
        "added memory": (profiled.peak_bytes - plain.peak_bytes) / 1e6,
    }
    has_ended_well = bool(profiled.outcome) and profiled.process.returncode == 0
    is_same = has_ended_well and profiled.outcome["results"] == plain.outcome["results"]
    is_repeatable = bool(spied.outcome) and spied.outcome["results"] == plain.outcome["results"]
    # Where two plain runs differ from each other, other results are no evidence against us.
    if is_same or is_repeatable or not has_ended_well:
        values["same"] = is_same
    return values


def judge_steps(run, capture, plain, profiled):
    counted = run.ranks[0].step if run else 0
    true_counts = profiled.outcome["steps"].values()
    is_counted = any(abs(counted - count) <= STEP_COUNT_TOLERANCE * count for count in true_counts)
    if not is_counted or not capture:
        return {"step count": is_counted, "step time": False}
    # The machine's speed drifts, so the pace of either run is a true one.
    fast, slow = sorted(launch.outcome["seconds"] * 1e6 / counted for launch in (plain, profiled))
    is_timed = fast / STEP_TIME_TOLERANCE <= capture.reported_step_us <= slow * STEP_TIME_TOLERANCE
    return {"step count": True, "step time": is_timed, "told step": capture.reported_step_us / fast}


def false_statements(summary, workload, profiled):
    """Return what the answer says of the job that is known to be false. Steps and lines have scores of their own."""
    statements = []
    if any(run.state != "finished" for run in summary.runs):
        statements.append("it has not finished")
    findings = [finding for answer in (*summary.runs, *summary.captures[-1:]) for finding in answer.findings]
    statements += [f"it has {finding.id}" for finding in findings if finding.id in NEVER_TRUE]
    if summary.captures and any(finding.gain_us > summary.captures[-1].reported_step_us for finding in findings):
        statements.append("a gain is larger than the step")
    texts = [text for finding in findings for text in (finding.message, finding.advice)]
    if not workload.trains and any(re.search(r"\btraining\b", text) for text in texts):
        statements.append("it trains")
    if clock := summary.wall_clock:
        slack = WALL_CLOCK_TOLERANCE * clock.total_seconds
        if clock.seconds_in("startup") > profiled.seconds - profiled.outcome["seconds"] + slack:
            statements.append("its loop is start-up")
        if does_not_apply(workload, "validate_less_often") and clock.seconds_in("evaluation"):
            statements.append("it evaluates")
        if clock.seconds_in("stall") > slack:
            statements.append("it stalls")
    return statements


def follow_advice(name, seed, folder, findings):
    """All of the fixes at once. The gain is that of the loop's second half, so one-off costs are told apart."""
    workload = WORKLOADS[name]
    advice = {finding.fix: finding.advice for finding in findings if finding.fix not in (None, *ASKS_FOR_NO_CHANGE)}
    if not advice:
        return {"has advice": False}
    original = Launch(name, seed, folder / "original")
    source = original.script.read_text()
    fixes = {"followed": [], "misapplied fixes": [], "without an edit": []}
    for fix, text in advice.items():
        before, source = source, edited(source, workload, fix, text)
        if does_not_apply(workload, fix):
            fixes["misapplied fixes"].append(fix)
        else:
            fixes["without an edit" if source == before else "followed"].append(fix)
    values = {"has advice": True, "misapplied": bool(fixes["misapplied fixes"])}
    values |= {key: ", ".join(names) for key, names in fixes.items() if names}
    if not fixes["followed"]:
        return values
    advised = Launch(name, seed, folder / "advised", source)
    (old_first, old_second), (new_first, new_second) = race(original, advised)
    if not original.outcome:
        raise RuntimeError(f"The plain job failed when it took turns: {original.last_words}")
    if not advised.outcome:
        return values | {"harmful": True, "advised error": advised.last_words}
    gain = old_second / new_second
    return values | {"harmful": gain < 1 / SLOWER, "gain": gain, "one-off seconds": new_first - old_first / gain}


def trial(name, seed, folder):
    workload = WORKLOADS[name]
    if missing := [library for library in workload.libraries if not importlib.util.find_spec(library)]:
        raise RuntimeError(f"{name} needs {', '.join(missing)}. Use `make bench`, or install the extra `field`.")
    # A server's main thread waits all along, which would hide the threads that do its work.
    spy = [*spy_command("spy.txt", with_waits=not workload.is_server), "--subprocesses", "--"]
    spied = Launch(name, seed, folder / "spied").run(before=spy)
    plain = Launch(name, seed, folder / "plain")
    profiled = Launch(name, seed, folder / "profiled")
    for launch, under in random.Random(seed).sample([(plain, []), (profiled, ["-m", "profiler", "run"])], 2):
        launch.run(under=under)
    for launch in (plain, spied):
        if not launch.outcome:
            raise RuntimeError(f"The job failed without the profiler: {launch.last_words}")
    values = judge_harm(plain, profiled, spied)
    if not profiled.outcome:
        return values | {"miss": f"The profiled job failed: {profiled.last_words}"}

    summary = analyse(profiled.folder / "profiling")
    run = summary.runs[-1] if summary.runs else None
    capture = summary.captures[-1] if summary.captures else None
    values |= judge_steps(run, capture, plain, profiled)
    statements = false_statements(summary, workload, profiled)
    values["true"] = not statements
    lines = run.lines if run else []
    ours = our_places(lines)
    first_line = spied.outcome["first_line"]
    if workload.runs_the_loop:
        # That all of the time is in `trainer.fit()` is true, and tells nothing.
        del ours[spied.script.name, first_line + 1]
    stacks = read_stacks(spied.folder / "spy.txt")
    theirs = spied_places(stacks, spied.script, first_line, named_parts(lines), workload.is_server)
    values |= judge_lines(ours, theirs)
    values |= follow_advice(
        name, seed, folder, [*(run.findings if run else []), *(capture.findings if capture else [])]
    )
    wrong = [key for key in ("same", "step count", "step time", "three lines") if values.get(key) is False]
    wrong += [key for key in ("misapplied", "harmful") if values.get(key)]
    wrong += [f"it says that {statement}" for statement in statements]
    if wrong:
        both = f"Our lines: {costliest_text(ours)}. py-spy's: {costliest_text(theirs)}."
        values["miss"] = f"Wrong: {', '.join(wrong)}. {both}"
    return values


def details(trials):
    """One row for each workload. Figures are medians, and the advice is that of its latest trial."""
    header = [
        "Workload",
        "Same results",
        "Time added",
        "Memory added",
        "Step count",
        "Step time",
        "Lines",
        "Overlap",
        "True",
        "Advice",
    ]
    rows = []
    for name in WORKLOADS:
        own = [trial.values for trial in trials if trial.kind == name and "added seconds" in trial.values]
        if not own:
            continue
        seconds = f"{_median(own, 'added seconds'):+.1f} s on {_median(own, 'plain seconds'):.0f} s"
        memory = f"{_median(own, 'added memory'):+.0f} MB"
        steps = [_how_often(own, "step count"), _how_often(own, "step time")]
        lines = f"{_median(own, 'lines'):.0f}%" if any("lines" in values for values in own) else "Cannot tell"
        answer = [*steps, _how_often(own, "three lines"), lines, _how_often(own, "true"), _advice_in_words(own[-1])]
        rows.append([f"`{name}`", _how_often(own, "same"), seconds, memory, *answer])
    return markdown_table(header, rows)


def _median(rows, key):
    return median(values[key] for values in rows if key in values)


def _how_often(rows, key):
    answers = [values[key] for values in rows if key in values]
    if not answers:
        return "Cannot tell"
    if all(answers):
        return "Yes"
    return f"**{sum(answers)} of {len(answers)}**" if any(answers) else "**No**"


def _advice_in_words(values):
    if "has advice" not in values:
        return "Cannot tell"
    sentences = []
    if "gain" in values:
        cost = f", after {values['one-off seconds']:.0f} s once" if values["one-off seconds"] >= 3 else ""
        speed = f"{values['gain']:.2f} times as fast"
        sentences.append(f"{values['followed']}: {f'**{speed}**' if values['harmful'] else speed}{cost}")
    elif "followed" in values:
        sentences.append(f"{values['followed']}: **the job fails**")
    if "misapplied fixes" in values:
        sentences.append(f"{values['misapplied fixes']}: **does not apply**")
    if "without an edit" in values:
        sentences.append(f"{values['without an edit']}: not tried")
    return "; ".join(sentences) or "None"
