"""What is said of ranks that wait for each other."""

from profiler.analysis.problems import Bubble, Communication, Imbalance, SlowLink, Straggler
from profiler.common.ranks import format_ranks
from profiler.common.units import counted, duration, ranks_label, size
from profiler.report.wording import gpus
from profiler.report.wording.terms import CAUSES, Job, Words, agreeing, at, takes

_MAX_HOSTS, _MAX_STEPS = 4, 12


def straggler(late: Straggler, job: Job) -> Words:
    message, evidence, worst = _who_is_late(late, job), [], f"Rank {late.worst.number}"
    if late.late_start_us:
        message += f" {agreeing(len(late.ranks), 'It is', 'They are')} already late when the step begins."
        evidence.append(f"{worst} begins it {duration(late.late_start_us)} after the first rank.")
    elif late.is_slow_device:
        said, evidence = gpus.slow_device(late)
        message += said
    elif late.cause and late.cause != "unknown":
        is_placed_next = late.explained_by and late.explained_by.place
        message += f" The extra time is in {CAUSES[late.cause]}{'' if is_placed_next else at(late.place)}."
    elif late.place:
        message += f" The extra time is at {late.place.where}."
    if late.fix != "capture_more_steps" and not (late.is_hidden or late.is_slow_device):
        evidence.append(
            f"{worst} spends {job.time(late.own_us)} on such work in all, and the others {duration(late.usual_us)}."
        )
    if late.hosts:
        evidence.append(f"Late on host: {', '.join(late.hosts[:_MAX_HOSTS])}.")
    if late.step_count == 1:
        evidence.append("One step cannot show whether the same rank is late in every step.")
    if late.slowest_operator:
        name, time = late.slowest_operator
        evidence.append(f"The largest difference is in {name[:160]}, which takes {job.time(time)} longer.")
    return message, evidence


def _who_is_late(late: Straggler, job: Job) -> str:
    who, count, delay = ranks_label(late.ranks), len(late.ranks), job.time(late.time_us)
    if len(late.late_steps) <= late.step_count / 2:
        which = f" ({format_ranks(late.late_steps)})" if len(late.late_steps) <= _MAX_STEPS else ""
        when = f"{len(late.late_steps)} of {late.step_count} steps{which}"
        return f"{who} held back the others in {when}, by up to {duration(late.longest_us)}."
    if late.fix == "move_layers":
        return f"{who} {agreeing(count, 'is', 'are')} a heavy pipeline stage, by {delay}."
    if late.is_hidden:
        return f"{who} does {delay} of work that no other rank does, while they do their own."
    return f"{who} {agreeing(count, 'holds', 'hold')} back the others by {delay}."


def imbalance(late: Imbalance, job: Job) -> Words:
    message = f"A different rank is late from step to step, and the others wait {job.time(late.time_us)} for it."
    if late.cause and late.cause != "unknown":
        message += f" The extra time is in {CAUSES[late.cause]}{at(late.place)}."
    evidence = [f"The late rank in each step: {', '.join(map(str, late.late_in_turn[:_MAX_STEPS]))}."]
    if late.has_uneven_stages:
        evidence.append("The pipeline's stages have unequal work too, and the gain is for equal work on all ranks.")
    return message, evidence


def bubble(problem: Bubble, job: Job) -> Words:
    return f"Even the busiest pipeline stage idles while the pipeline fills and drains. {takes(problem, job)}", []


def communication(problem: Communication, job: Job) -> Words:
    what = job.on(problem.ranks, "no computation overlaps communication")
    message = f"{what}{at(problem.place)}. {takes(problem, job)}"
    if problem.may_be_waiting:
        message += " How much of it is waiting for a slower rank cannot be told."
    if (call := problem.costliest) is None:
        return message, []
    evidence = [f"It makes {job.each_step(counted(round(problem.calls_per_step, 1), f'{call.name} call'))}."]
    if call.bytes and call.bus_bytes_per_second and not problem.may_be_waiting:
        evidence.append(
            f"The costliest moves {size(call.bytes)}, at a bus bandwidth of {size(call.bus_bytes_per_second)}/s. If "
            "a large one is far below the link's rate, check the network's settings first."
        )
    elif call.bytes:
        evidence.append(f"The costliest moves {size(call.bytes)}.")
    return message, evidence


def slow_link(link: SlowLink, job: Job) -> Words:
    message = f"The link between {ranks_label(link.ranks).lower()} is slower than its peers. {takes(link, job)}"
    own, usual = duration(link.own_us), duration(link.usual_us)
    return message, [f"Their {link.kind} of {size(link.bytes)} takes {own}, against {usual} in other groups."]
