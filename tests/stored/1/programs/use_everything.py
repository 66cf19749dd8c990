"""A program written against the first release, through all of its public interface."""

import contextlib
import dataclasses
import io
import json
import runpy
import sys
from pathlib import Path

import torch

import profiler
from profiler import ConfigError, Profiler, ProfilerConfig, ProfilerError, analyse, load_config, profile_model_time
from profiler.bench import compare, latency_stats, measure
from profiler.integrations.lightning import ProfilerCallback as LightningCallback
from profiler.integrations.transformers import ProfilerCallback as TransformersCallback

EVERY_KEY = {
    "enable": True,
    "profile_type": "static",
    "ranks": "all",
    "engine": "torch",
    "strict": True,
    "stop_timeout": 120,
    "keep_last": 5,
    "max_backlog_mb": 100,
    "staging_path": "staging",
    "static_param": {
        "level": "level1",
        "with_cpu": True,
        "record_shapes": True,
        "with_memory": True,
        "with_stack": False,
        "save_path": "out",
        "start_step": 12,
        "end_step": 14,
        "warmup_steps": 1,
        "every": 100,
        "repeat": 1,
        "data_simplification": True,
        "aic_metrics_type": "PipeUtilization",
        "analyse_flag": True,
    },
    "dynamic_param": {"config_path": "requests", "signal": "SIGUSR2", "max_steps": 10},
    "monitor": {
        "enable": True,
        "ignore_steps": 1,
        "slow_factor": 2,
        "slowdown_factor": 1.3,
        "slowdown_steps": 20,
        "max_captures": 0,
        "cooldown_seconds": 600,
        "hang_seconds": 300,
        "flush_seconds": 10,
        "samples_per_step": 4,
    },
    "memory_profile": {
        "enable": False,
        "start_step": 0,
        "end_step": 2,
        "save_path": "snapshots",
        "dump_ranks": [0],
        "stacks": "python",
        "max_entries": 10,
        "mem_info": False,
    },
}
EVERY_FLAG = {
    "demo": "--output",
    "check": "--set --json",
    "analyse": "--json --export-type --output --max-process-number --scheduler --profiler-path --mm-tool",
    "analyze": "--json",
    "diff": "--fail-above --json",
    "merge": "--output",
    "report": "--output",
    "view": "--port",
    "trigger": "--steps --ranks --level --start-step --wait --timeout --job",
    "status": "--job --json",
    "recover": "",
    "run": "--config -m --set --step-on --only --optimizer",
    "bench": "--config --model --tokenizer --task --generative-model --backend --provider --precision --quantization "
    "--batch-size --batch --seq-len --batch-sizes --sequence-lengths --nb-threads --threads --device --warmup "
    "--nb-measures --atol --seed --optimization-level --io-binding --layers --trace --output --json",
    "compare": "--time --cprofile --lines --trace --output --seconds --no-check --rtol --atol --threads --seed --json",
}


def command(*arguments):
    """What `profiler ARGUMENTS` prints."""
    sys.argv = ["profiler", *arguments]
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())) as output:
        try:
            runpy.run_module("profiler", run_name="__main__")
        except SystemExit as ending:
            assert not ending.code, arguments
    output.flush()
    return output.buffer.getvalue().decode()


Path("config.json").write_text(json.dumps({"profile": EVERY_KEY}))
config = load_config(source="config.json", overrides=["static_param.level=level0"])
assert isinstance(config, ProfilerConfig) and config.static_param.level == "level0"
assert dataclasses.replace(ProfilerConfig(), strict=True).strict
try:
    load_config({"ranks": "some"})
except ConfigError as error:
    assert isinstance(error, ProfilerError) and isinstance(error, ValueError)
else:
    raise AssertionError("a wrong config was taken")

model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
prof = Profiler(config=config).start(step=10)
prof.attach(model=model, optimizer=optimizer)


@prof.span(name="update")
def update():
    optimizer.step()


for step, batch in enumerate(prof.timed(loader=[torch.ones(4, 8)] * 14), 10):
    with prof.span("loss"):
        loss = model(batch).sum()
    loss.backward()
    update()
    if step == 15:
        prof.trigger(steps=1)
    prof.step()
prof.stop()
assert prof.config == config
assert [(one.steps, one.state, len(one.paths), one.error) for one in prof.captures] == [
    ([12, 13], "published", 1, None),
    ([16], "published", 1, None),
]
with Profiler({"enable": False}) as disabled:
    disabled.step()

summary = analyse(path="out", processes=1, scheduler=None)
capture, rank = summary.captures[0], summary.captures[0].ranks[0]
assert (capture.missing_ranks, capture.unreadable, summary.warnings, summary.schema_version) == ([], [], [], 1)
assert [step.step for step in rank.steps] == [12, 13] and rank.step_us > rank.breakdown.forward_us > 0
assert {"aten::addmm", "loss", "update"} <= {operator.name for operator in rank.operators}
assert rank.shapes and rank.memory[0].peak_bytes and isinstance(rank.symptoms, dict) and rank.device is None
assert all(finding.id and finding.message and finding.advice for finding in capture.findings)
assert summary.runs[0].ranks[0].timers[0].name == "step" and isinstance(summary.slow_steps, list)

with profile_model_time(model=model, use_cuda_events=False) as timer:
    model(batch)
assert len(timer.model_times()) == 1
timer.remove()
result = measure(fn=lambda: model(batch), warmup=1, runs=3, batch_size=4, device="cpu", threads=1, seed=0, memory=True)
assert result.min_ms <= result.p50_ms <= result.max_ms and result.qps and result.peak_host_bytes
assert latency_stats([0.001, 0.003], batch_size=2).mean_ms == 2
functions = {"old": lambda: 1, "new": lambda: 1}
comparison = compare(functions, seconds=0.01, check=True, rtol=0, atol=0, device="cpu", threads=1, seed=0)
assert comparison.results["new"].low <= comparison.results["new"].ratio and comparison.results["new"].verdict
assert profiler.bench.measure is measure and profiler.__version__

for callback in (LightningCallback(config), TransformersCallback(config=config)):
    assert isinstance(callback.profiler, Profiler)

for name, flags in EVERY_FLAG.items():
    offered = command(name, "--help").replace(",", " ").split()
    assert set(flags.split()) <= set(offered), name
first, second = (one.paths[0] for one in prof.captures)
assert json.loads(command("check", "config.json", "keep_last=2", "--json"))["keep_last"] == 2
assert json.loads(command("analyse", "out", "--json"))["captures"][0]["ranks"][0]["steps"][0]["step"] == 12
assert json.loads(command("diff", first, second, "--json"))["step"]["before_us"] > 0
assert json.loads(command("status", "requests", "--json"))["ranks"][0]["state"] == "stopped"
command("analyse", "out", "--export-type", "text", "--export-type", "db", "-o", "tables")
command("merge", first, "-o", "merged.json.gz")
command("report", "out", "-o", "report.html")
command("recover", "out")
assert all(
    map(Path.exists, map(Path, ("tables/op_statistic.csv", "tables/analysis.db", "merged.json.gz", "report.html")))
)
