"""The monitor, dumps and traces of simulated jobs whose hosts run ahead of their GPUs."""

import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pynvml
import pytest
from support import ROOT, wait_for

from benchmarks.gpu_simulator import LAYOUTS, Plan, simulate
from benchmarks.gpu_simulator_files import (
    TIMEOUT_SECONDS,
    last_moment,
    recorder_at,
    write_dumps,
    write_records,
    write_traces,
)
from profiler import analyse
from profiler.records.monitor_record import GpuHealth, read_monitor_record
from profiler.trace import classify
from profiler.watcher.gpus import GpuWatch

REAL_DUMP = ROOT.parent / "shared" / "real" / "flight_recorder_hang" / "_dump_0"


def monitored(layout, **changes):
    plan = Plan(layout, 8, **{"rank": 5} | changes)
    return analyse(write_records("out", plan, simulate(plan))).runs[0]


def blamed(run):
    return [(one.id, one.ranks) for one in run.findings if not one.explains]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("syncs", ["rank 0", "all"])
def test_a_gpu_that_is_a_tenth_slower_is_named(layout, syncs):
    run = monitored(layout, fault="slow_gpu", size=0.11, syncs=syncs, buffer=12 if layout == "fsdp" else 2000)
    assert blamed(run) == [("straggler", [5])]
    assert "longer than the others'" in run.verdict and run.findings[0].where is None


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_rank_that_reads_the_loss_is_not_blamed(layout):
    run = monitored(layout, syncs="rank 0")
    assert blamed(run) == []
    assert any("cannot be seen" in text for text in run.warnings) == (layout in ("fsdp", "tensor"))


def test_a_wait_that_came_after_the_recorder_was_read_is_not_taken_for_own_work():
    """With this seed, a stretch with a receive passes between the reading and the watcher's next look."""
    monitored("pipeline", seed=10, buffer=12, is_attached=False, layers=4, layer_seconds=0.017)
    parts = [part for path in Path("out").rglob("*.monitor.json") for part in read_monitor_record(str(path)).arrivals]
    own_us = [sum(max(times) for name, times in one.timers.items() if name.startswith("own/passes")) for one in parts]
    backward_of_heaviest_stage_us = 1.2 * 2 * 4 * 17_000
    assert 0 < max(own_us) < 1.05 * backward_of_heaviest_stage_us


def test_a_rank_that_knows_more_of_its_stretches_than_its_peers_is_not_blamed():
    monitored("pipeline")
    for path in Path("out").rglob("*.monitor.json"):
        record = read_monitor_record(str(path))
        for part in record.arrivals if record.rank != 5 else ():
            edges = max((name for name in part.timers if name.startswith("busy/passes")), key=part.timers.get)[5:]
            del part.timers[f"own/{edges}"], part.timers[f"busy/{edges}"]
        path.write_bytes(msgspec.json.encode(record))
    run = analyse("out").runs[0]
    assert blamed(run) == [] and not any("cannot be seen" in text for text in run.warnings)


@pytest.mark.parametrize(("fault", "size", "found"), [("slow_loader", 0.5, "straggler"), ("stall", 2.0, "stall")])
def test_a_late_host_is_named_at_its_line(fault, size, found):
    run = monitored("fsdp", fault=fault, size=size, syncs="all", steps=40)
    assert (blamed(run), run.findings[0].where) == ([(found, [5])], "data.py:11 in read")


def test_a_job_that_its_hosts_pace_says_what_cannot_be_seen():
    run = monitored("fsdp", layer_seconds=0.0001, optimizer_seconds=0.0001, transfer_seconds=1e-5, steps=900)
    assert any(text.startswith("A slow GPU cannot be seen on ranks 0-7") for text in run.warnings)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("fault", ["loader", "backward"])
def test_the_hung_rank_is_named_before_the_timeout_and_from_dumps(layout, fault):
    run = monitored(layout, fault=fault, syncs="rank 0")
    assert blamed(run)[0] == ("hang", [5])
    assert all(hang.noticed_at - hang.began_at < 0.6 * TIMEOUT_SECONDS for rank in run.ranks for hang in rank.hangs)
    programs = simulate(plan := Plan(layout, 8, rank=5, fault=fault, syncs="rank 0"))
    assert blamed(analyse(write_dumps("dumps", plan, programs, last_moment(programs))).runs[0]) == [("hang", [5])]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_hosts_that_have_queued_more_or_less_are_no_mismatch(layout):
    run = monitored(layout, fault="kernel", rank=3)
    assert (blamed(run)[0], run.findings[0].fix) == (("hang", []), "check_network")
    assert "first to fail" not in run.verdict


def test_a_gain_from_the_optimizer_alone_has_a_range_that_begins_at_what_was_measured():
    (finding,) = monitored("fsdp", fault="slow_gpu", size=0.3, optimizer_seconds=0.008).findings
    assert finding.gain_low_us <= 0.31 * 8000 < finding.gain_us / 10


def test_a_gpu_at_a_lower_clock_gets_a_warning_though_no_rank_is_seen_to_be_late():
    monitored("fsdp")
    for path in Path("out").rglob("*.monitor.json"):
        record = read_monitor_record(str(path))
        record.gpu = GpuHealth(index=record.rank, clock_mhz=1100 if record.rank == 3 else 1700, throttled_by=["power"])
        path.write_bytes(msgspec.json.encode(record))
    told = [text for text in analyse("out").runs[0].warnings if "throttled" in text]
    assert told == ["GPU 3 of rank 3 is throttled by its power limit."]


def test_dumps_of_only_some_ranks_clear_nothing():
    programs = simulate(plan := Plan("ddp", 8))
    min(Path(write_dumps("dumps", plan, programs, last_moment(programs))).iterdir()).unlink()
    assert analyse("dumps").runs[0].verdict.startswith("Whether the job hung cannot be told")


@pytest.mark.parametrize("layout", ["ddp", "tensor"])
@pytest.mark.parametrize(("has_timing", "named"), [(True, [5]), (False, [])])
def test_a_stuck_kernel_is_only_named_where_the_recorder_shows_it(layout, has_timing, named):
    assert blamed(monitored(layout, fault="kernel", has_timing=has_timing, launches=10))[0] == ("hang", named)


def test_a_healthy_pipelines_dumps_are_no_hang():
    programs = simulate(plan := Plan("pipeline", 8))
    assert analyse(write_dumps("dumps", plan, programs, last_moment(programs))).runs[0].findings == []


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_its_traces_name_the_same_rank(layout):
    plan = Plan(layout, 8, fault="slow_gpu", rank=5, size=0.3)
    assert blamed(analyse(write_traces("traces", plan, simulate(plan))).captures[0])[0] == ("straggler", [5])


@pytest.mark.skipif(not REAL_DUMP.exists(), reason=f"the real dumps are not in {REAL_DUMP.parent}")
def test_its_dumps_have_the_fields_of_real_ones():
    real, plan = pickle.loads(REAL_DUMP.read_bytes()), Plan("pipeline", 8)
    ours = recorder_at(plan, simulate(plan)[0], 1.0)
    assert ours.keys() <= real.keys() and ours["version"] == real["version"]
    for entry in ours["entries"]:
        assert {key: type(value) for key, value in entry.items()} == {
            key: type(real["entries"][0][key]) for key in entry
        }
    assert real["entries"][0]["profiling_name"] in {entry["profiling_name"] for entry in ours["entries"]}


def test_a_slow_ranks_finding_has_what_nvml_says(monkeypatch):
    """NVML is a stand-in here. tests/gpu asks the real one."""

    def health(index, clock, reasons):
        def not_supported(*_):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

        answers = {
            "Index": index,
            "ClockInfo": clock,
            "CurrentClocksEventReasons": reasons,
            "HandleByUUID": 1,
            "Temperature": 91,
        }
        names = {
            name: not_supported if name.startswith("nvmlDevice") else value for name, value in vars(pynvml).items()
        }
        names |= {f"nvmlDeviceGet{name}": lambda *_, value=value: value for name, value in answers.items()}
        monkeypatch.setitem(sys.modules, "pynvml", SimpleNamespace(**names | {"nvmlInit": lambda: None}))
        watch = GpuWatch("GPU-1")
        return wait_for(lambda: watch.health)

    monitored("ddp", fault="slow_gpu", size=0.3)
    capped = pynvml.nvmlClocksEventReasonSwPowerCap
    hot = capped | pynvml.nvmlClocksEventReasonHwThermalSlowdown
    for path in Path("out").rglob("*.monitor.json"):
        record = read_monitor_record(str(path))
        record.gpu = health(3, 1200, hot) if record.rank == 5 else health(0, 1700, capped)
        path.write_bytes(msgspec.json.encode(record))
    run = analyse("out").runs[0]
    assert run.verdict.endswith("GPU 3 is throttled by heat.") and "cooling" in run.findings[0].advice
    assert (run.warnings, "1,200 MHz, where the others run at 1,700" in run.findings[0].evidence[0]) == ([], True)


@pytest.mark.parametrize(
    "kernel",
    [
        "void sglang::all_reduce_one_shot_push_kernel<float>(Params)",
        "c10d::symmetric_memory::barrier_kernel(unsigned int**, int)",
        "void tensorrt_llm::kernels::moe_comm::moeA2ADispatchKernel<8>(int)",
        "void hybrid_ep::dispatch_kernel<float>(Params)",
    ],
)
def test_other_libraries_communication_kernels_are_known(kernel):
    assert classify.is_communication_kernel(kernel) and not classify.is_communication_kernel(
        "void at::native::barrier_option<int>()"
    )
