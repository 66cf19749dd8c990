"""Loops that others wrote, with nothing planted: is `profiler run` harmless to them, and is its answer true?"""

import importlib.util
import itertools
import random
import re
from collections import Counter
from statistics import geometric_mean, median

from benchmarks.field_launches import Launch, race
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
    Median("lines", "The time that we and py-spy put at the same lines", at_least=80, unit="%"),
    Rate("has advice", "There is advice"),
    Rate("misapplied", "Some of it does not apply to the job", at_most=0),
    Rate("harmful", "Following it breaks the job, or makes it more than 5% slower", at_most=0),
    Median("gain", "Times as fast after following it, as a geometric mean", at_least=1.5, summarise=geometric_mean),
]
STEP_COUNT_TOLERANCE = 0.02
STEP_TIME_TOLERANCE = 1.25
# Two lines whose shares differ by less than this are equally costly, as far as samples can tell.
EQUAL_SHARES = 0.05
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


def our_lines(capture):
    """The share of the recorded step at each file and line, on the first rank."""
    shares = Counter()
    places = itertools.chain.from_iterable(capture.ranks[0].places.values()) if capture else []
    for place in places:
        for where, time_us in place.lines:
            if line := re.match(r"(.+):(\d+) in ", where):
                shares[line[1], int(line[2])] += time_us / capture.step_us
    # A line can stand under two causes, and saying more than the whole step must not raise the score.
    whole = max(shares.total(), 1)
    return Counter({line: share / whole for line, share in shares.items()})


def spied_lines(stacks, script, first_line, ours):
    """A sample goes to its innermost line that is in the script, or that we have named in a library."""
    samples = Counter()
    for stack in stacks:
        own = [frame for frame in stack.frames if frame.file in (script.name, str(script))]
        if not own or (own[0].function == "<module>" and own[0].line < first_line):
            continue
        for frame in reversed(stack.frames):
            named = [(file, line) for file, line in ours if line == frame.line and frame.file.endswith(f"/{file}")]
            if named or frame in own:
                samples[named[0] if named else (script.name, frame.line)] += stack.samples
                break
    return Counter({line: count / samples.total() for line, count in samples.items()})


def judge_lines(ours, theirs):
    if not ours:
        return {"lines": 0.0, "top line": False}
    ((top_line, _),) = ours.most_common(1)
    return {"lines": 100 * (ours & theirs).total(), "top line": theirs[top_line] >= max(theirs.values()) - EQUAL_SHARES}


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
    ours = our_lines(capture)
    if workload.runs_the_loop:
        # That all of the time is in `trainer.fit()` is true, and tells nothing.
        del ours[spied.script.name, spied.outcome["first_line"] + 1]
    theirs = spied_lines(read_stacks(spied.folder / "spy.txt"), spied.script, spied.outcome["first_line"], ours)
    values |= judge_lines(ours, theirs)
    values |= follow_advice(
        name, seed, folder, [*(run.findings if run else []), *(capture.findings if capture else [])]
    )
    wrong = [key for key in ("same", "step count", "step time", "top line") if values.get(key) is False]
    wrong += [key for key in ("misapplied", "harmful") if values.get(key)]
    if wrong:
        values["miss"] = f"Wrong: {', '.join(wrong)}. Our lines: {_costliest(ours)}. py-spy's: {_costliest(theirs)}."
    return values


def _costliest(shares):
    return ", ".join(f"{file}:{line} {share:.0%}" for (file, line), share in shares.most_common(3)) or "none"


def details(trials):
    """One row for each workload. Figures are medians, and the advice is that of its latest trial."""
    header = ["Workload", "Same results", "Time added", "Memory added", "Step count", "Step time", "Lines", "Advice"]
    rows = []
    for name in WORKLOADS:
        own = [trial.values for trial in trials if trial.kind == name and "added seconds" in trial.values]
        if not own:
            continue
        seconds = f"{_median(own, 'added seconds'):+.1f} s on {_median(own, 'plain seconds'):.0f} s"
        memory = f"{_median(own, 'added memory'):+.0f} MB"
        steps = [_how_often(own, "step count"), _how_often(own, "step time")]
        lines = f"{_median(own, 'lines'):.0f}%" if any("lines" in values for values in own) else "Cannot tell"
        rows.append([f"`{name}`", _how_often(own, "same"), seconds, memory, *steps, lines, _advice_in_words(own[-1])])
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
