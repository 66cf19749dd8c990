"""What a rank does with the time that it loses to one cause."""

from profiler.analysis.problems import Cost, CrowdedCores
from profiler.common.units import counted, duration
from profiler.report.wording import compiling
from profiler.report.wording.terms import Job, Words, at, takes

_PLAIN = {
    "python": "Python runs outside any operator",
    "host_sync": "the {device} idles because the CPU waits for it, and has queued nothing more",
    "host_compute": "operators run on the CPU while the {device} idles",
    "copies": "tensors are copied",
    "gc_pause": "Python's garbage collector pauses the job",
    "recompile": "torch.compile is compiling",
    "startup": "the first use of a device, a library or a kernel does one-off work",
    "allocator": "the {device}'s memory is allocated and freed, and not reused",
    "unfused": "elementwise operators run one after another, where one kernel could do them all",
}
_LOADER = {
    "no_workers": "the DataLoader has no workers, so training waits while each batch is loaded",
    "no_data_loader": "training waits while each batch is loaded",
    "slow_sample": "single slow samples hold up the DataLoader",
    "epoch_start": "training waits for the first batch of an epoch",
    "handing_over": "the DataLoader's workers take long to hand over batches that are ready",
}
_COUNTED = {
    "host_sync": "blocking call",
    "copies": "copy",
    "gc_pause": "collection",
    "recompile": "compilation",
    "startup": "slow first call",
    "allocator": "call",
    "host_compute": "such operator",
    "unfused": "such operator",
}


def cost(problem: Cost, job: Job) -> Words:
    what, evidence = _what_costs(problem, job), _evidence(problem, job)
    history = problem.worst.trace.compiled if problem.worst.trace else None
    if history and problem.id == "recompile" and (function := history.most_recompiled):
        why = job.on(problem.ranks, compiling.recompiled(function))
        return f"{why}. {takes(problem, job)}{compiling.failed_guard(function)}", evidence
    if history and problem.id == "graph_break":
        why = job.on(problem.ranks, f"the graph of torch.compile breaks{at(problem.place)}: {history.breaks[0].reason}")
        return f"{why}. Between its graphs, {what}. {takes(problem, job)}", compiling.each_break(history.breaks[1:])
    return f"{job.on(problem.ranks, what)}{at(problem.place)}. {takes(problem, job)}", evidence


def _what_costs(cost: Cost, job: Job) -> str:
    """It begins as it would in the middle of a sentence."""
    rank, symptom = cost.worst, cost.worst.symptom(cost.column)
    if cost.column.startswith("optimizer") and rank.trace and (optimizer := rank.trace.optimizer):
        if optimizer.is_foreach:
            return f"{optimizer.name} goes over all parameters once for each part of its update"
        return f"{optimizer.name} updates {counted(optimizer.tensors, 'tensor')} one at a time"
    if cost.column == "data_loading":
        if rank.loader == "few_workers" and rank.workers:
            workers = "one worker" if rank.workers == 1 else f"{rank.workers} workers"
            return f"the DataLoader's {workers} cannot keep up"
        return _LOADER.get(rank.loader or "", "training waits for the DataLoader")
    if cost.column in ("small_ops", "looped_ops"):
        return _small_operators(cost, job)
    if cost.column == "contention":
        holder = f"the thread {symptom.culprit}" if symptom.culprit else "another thread"
        return f"training waits for the GIL, which {holder} holds"
    if cost.column == "python" and not cost.is_whole_cause and not cost.place:
        return "Python also runs outside any operator at many other places"
    return _PLAIN[cost.column].format(device=job.device)


def _small_operators(cost: Cost, job: Job) -> str:
    count, trace = cost.worst.symptom(cost.column).count, cost.worst.trace
    operators = "many small operators"
    if count and trace and cost.is_whole_cause:
        operators = job.each_step(counted(round(count / trace.measured_steps), "small operator"))
    if cost.column == "looped_ops":
        return f"a Python loop runs {operators}"
    if cost.worst.on_device:
        return f"the {job.device} idles while the CPU launches {operators}"
    return f"the job runs {operators}, and the CPU spends longer dispatching them than computing"


def _evidence(cost: Cost, job: Job) -> list[str]:
    rank, symptom, lines = cost.worst, cost.worst.symptom(cost.column), []
    steps = rank.trace.measured_steps if rank.trace else 1
    if cost.column in _COUNTED and symptom.count:
        if symptom.count < steps:
            lines.append(f"It has {counted(symptom.count, _COUNTED[cost.column])} in {steps} steps.")
        else:
            lines.append(f"It has {job.each_step(counted(round(symptom.count / steps), _COUNTED[cost.column]))}.")
        lines[-1] += f" Most of the time is in {symptom.culprit[:160]}." * bool(symptom.culprit)
    elif cost.column in ("small_ops", "looped_ops") and symptom.culprit and cost.is_whole_cause:
        lines.append(f"A frequent one is {symptom.culprit[:160]}.")
    elif cost.column == "python" and cost.is_whole_cause and symptom.kind and not cost.place:
        lines.append(f"Its longest stretch is {symptom.kind} {symptom.culprit[:160]}.")
    if cost.column == "python" and rank.trace and not rank.trace.run and not rank.places.get("python"):
        lines.append("To see its line, capture with this profiler, or with with_stack=True.")
    if cost.column == "data_loading" and rank.loader == "not_followed":
        lines.append("To see the workers' line, call start() before iterating over the DataLoader.")
    if cost.lacks_cores and rank.core_use:
        lines.append(f"The job keeps {rank.core_use.used:.1f} of its {counted(rank.core_use.available, 'core')} busy.")
    if cost.place and (others := [where for where, _ in cost.place.lines[1:]]):
        lines.append(f"The same function has more of it at {' and '.join(others)}.")
    if cost.other_places:
        lines.append(f"Also at: {', '.join(place.where for place in cost.other_places)}.")
    if cost.worst.trace and cost.column == "host_sync" and symptom.time_us / steps > 2 * cost.time_us:
        lines.append(
            f"The CPU is blocked for {duration(symptom.time_us / steps)}, and the {job.device} has work for the rest."
        )
    return lines


def crowded_cores(problem: CrowdedCores, job: Job) -> Words:
    message = job.on(
        problem.ranks,
        f"there are more threads than cores, so the training thread waits for a core {problem.share:.0%} of the time.",
    )
    crowding = problem.worst.trace.crowding if problem.worst.trace else None
    if crowding is None:
        return message, []
    return message, [
        f"It may use {counted(crowding.cores, 'core')}, on a host with {counted(crowding.ranks_on_host, 'rank')}. "
        f"Torch has {counted(crowding.operator_threads, 'thread')} for an operator, and on average "
        f"{crowding.runnable_threads:g} threads wanted a core."
    ]
