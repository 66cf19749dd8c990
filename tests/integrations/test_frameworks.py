"""Against the real packages."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from support import ROOT, cli, free_port, get, job, names, python, serving, steps_in, traces

from profiler import Profiler, analyse

pytestmark = pytest.mark.slow

STATIC = ROOT / "configs/static.yaml"


def config(start, end, folder):
    return {
        "static_param": {"save_path": folder, "start_step": start, "end_step": end},
        "monitor": {"enable": True, "ignore_steps": 0, "max_captures": 0},
    }


def check_training(folder, steps):
    """Two batches make a step, and the validation inside the window is one empty range."""
    (trace,) = traces(folder)
    found = names(trace)
    assert steps_in(trace) == steps
    assert (found.count("aten::linear"), found.count("Optimizer.step#SGD.step"), found.count("validation")) == (
        2 * len(steps),
        len(steps),
        1,
    )
    assert {timer.name for timer in analyse(folder).runs[0].ranks[0].timers} >= {
        "step",
        "data",
        "forward",
        "backward",
        "optimizer",
        "checkpoint",
        "validation",
    }


@pytest.mark.filterwarnings("ignore")
def test_lightning_can_script_its_model_inside_a_window():
    import lightning

    from profiler.integrations.lightning import ProfilerCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def forward(self, batch):
            return self.layer(batch)

        def training_step(self, batch):
            assert self.to_torchscript()(batch).equal(self(batch))
            return self(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    callback = ProfilerCallback(
        {"static_param": {"save_path": "out", "start_step": 1, "end_step": 3, "with_memory": True}}
    )
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(max_steps=4, accelerator="cpu", callbacks=[callback], **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(8, 4)))
    assert steps_in(traces()[0]) == [1, 2]


@pytest.mark.filterwarnings("ignore")
def test_lightning_with_accumulation_epochs_validation_and_resume():
    import lightning

    from profiler.integrations.lightning import ProfilerCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    def fit(callback, epochs, **resume):
        loader = torch.utils.data.DataLoader(torch.ones(8, 4))
        trainer = lightning.Trainer(
            max_epochs=epochs,
            accumulate_grad_batches=2,
            callbacks=[callback],
            accelerator="cpu",
            logger=lightning.pytorch.loggers.CSVLogger("logs"),
            log_every_n_steps=2,
            enable_progress_bar=False,
        )
        trainer.fit(Module(), loader, loader, **resume)
        assert "profiler/step_ms/p50" in Path(trainer.log_dir, "metrics.csv").read_text()
        assert [capture.state for capture in callback.profiler.captures] == ["published"]
        return trainer.checkpoint_callback.best_model_path

    checkpoint = fit(ProfilerCallback(config(3, 6, "first")), 3)
    check_training("first", [3, 4, 5])
    fit(ProfilerCallback(config(15, 17, "resumed")), 6, ckpt_path=checkpoint)
    check_training("resumed", [15, 16])


@pytest.mark.filterwarnings("ignore")
def test_lightning_with_two_optimizers_has_an_iteration_in_every_step():
    import lightning

    from profiler.integrations.lightning import ProfilerCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.automatic_optimization = torch.nn.Linear(4, 1), False

        def training_step(self, batch):
            for optimizer in self.optimizers():
                self.manual_backward(self.layer(batch).sum())
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD([parameter], 0.01) for parameter in self.parameters()]

    resume = None
    for epochs, start in ((1, 3), (2, 9)):
        callback = ProfilerCallback(config(start, start + 1, str(start)))
        trainer = lightning.Trainer(max_epochs=epochs, callbacks=[callback], accelerator="cpu", logger=False)
        trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(8, 4)), ckpt_path=resume)
        resume = trainer.checkpoint_callback.best_model_path
        assert names(traces(str(start))[0]).count("aten::linear") == 2


@pytest.mark.filterwarnings("ignore")
def test_the_transformers_trainer_with_accumulation_epochs_validation_and_resume():
    import transformers

    from profiler.integrations.transformers import ProfilerCallback

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def forward(self, x, labels):
            return {"loss": self.layer(x).sum()}

    def train(callback, epochs, **resume):
        data = [{"x": torch.ones(4), "labels": 0}] * 8
        schedule = {
            "num_train_epochs": epochs,
            "gradient_accumulation_steps": 2,
            "eval_strategy": "epoch",
            "save_strategy": "epoch",
            "logging_steps": 2,
        }
        arguments = transformers.TrainingArguments(
            "saved",
            per_device_train_batch_size=1,
            optim="sgd",
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
            **schedule,
        )
        seen, logger = set(), transformers.TrainerCallback()
        logger.on_log = lambda *_, logs, **__: seen.update(logs)
        callbacks = [logger, callback]
        transformers.Trainer(Model(), arguments, train_dataset=data, eval_dataset=data, callbacks=callbacks).train(
            **resume
        )
        assert "profiler/step_ms/p50" in seen

    train(ProfilerCallback(config(3, 6, "first")), 3)
    check_training("first", [3, 4, 5])
    train(ProfilerCallback(config(15, 17, "resumed")), 6, resume_from_checkpoint=True)
    check_training("resumed", [15, 16])


def test_the_accelerate_example():
    python(ROOT / "examples/with_accelerate.py", STATIC)
    (trace,) = traces("profiling")
    assert (steps_in(trace), names(trace).count("aten::linear")) == ([10, 11, 12], 6)


def test_the_hydra_example():
    python(ROOT / "examples/with_hydra.py", "profile.static_param.start_step=9")
    assert [steps_in(trace) for trace in traces("outputs")] == [[9, 10, 11]]


def test_the_server_example():
    port, done = free_port(), threading.Event()

    def keep_asking():
        while not done.is_set():
            get(f"http://127.0.0.1:{port}")

    with serving() as start:
        server = start([ROOT / "examples/server.py", ROOT / "configs/dynamic.yaml", port], port)
        clients = [threading.Thread(target=keep_asking) for _ in range(2)]
        [client.start() for client in clients]
        try:
            (path,) = [
                line
                for line in cli("trigger", "profiling", "--steps", 20, "--wait").stdout.splitlines()
                if line.endswith(".gz")
            ]
        finally:
            done.set()
            [client.join() for client in clients]
        server.send_signal(signal.SIGTERM)
        assert server.wait() == -signal.SIGTERM
    assert names(path).count("predict") == len(steps_in(path)) > 0


def test_the_slurm_example_with_stand_ins_for_slurms_commands(tmp_path):
    for name, body in {
        "srun": 'exec "$@"',
        "scontrol": "echo 127.0.0.1",
        "profiler": f'touch recovered; exec {sys.executable} -m profiler "$@"',
        "torchrun": f'exec {sys.executable} -m torch.distributed.run --local-addr 127.0.0.1 "$@"',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SUBMIT_DIR": tmp_path, "JOB_ID": 77, "JOB_NODELIST": "n", "NNODES": 1, "GPUS_PER_NODE": "a1:1,h1:1"}
    environment = {
        **os.environ,
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "PORT": str(free_port()),
        **{f"SLURM_{key}": str(value) for key, value in slurm.items()},
    }
    subprocess.run(
        ["bash", ROOT / "examples/slurm.sbatch", ROOT / "examples/plain_training.py"],
        env=environment,
        check=True,
        timeout=300,
    )
    assert [rank.rank for rank in analyse("profiling/77").runs[0].ranks] == [0, 1]
    assert Path("recovered").exists()


def test_ddp_and_fsdp():
    job("frameworks/ddp_and_fsdp", ranks=2)
    for folder in ("ddp", "fsdp"):
        summary = analyse(folder)
        found = [(finding.id, finding.ranks) for finding in summary.captures[0].findings]
        assert sorted(found) == [("straggler", [1]), ("waiting", [1])]
        assert {timer.name for timer in summary.runs[0].ranks[0].timers} >= {"forward", "backward", "optimizer"}


@pytest.mark.parametrize("attach_to", ["inner", "compiled"])
def test_hooks_and_spans_cause_no_graph_break_and_no_recompile(attach_to):
    prof, graphs = Profiler(config(2, 4, "out")), []

    class Model(torch.nn.Linear):
        @prof.span("decorated")
        def activate(self, x):
            return x.sin()

        def forward(self, x):
            with prof.span("inside"):
                return self.activate(super().forward(x))

    torch.compiler.reset()
    model = Model(4, 4)
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with prof:
        prof.attach(model if attach_to == "inner" else compiled, optimizer)
        for batch in prof.timed([torch.ones(4)] * 8):
            with prof.span("outside"):
                compiled(batch).sum().backward()
            optimizer.step(), prof.step()
    compiled(torch.ones(4))
    assert len(graphs) == 1
    assert names(traces()[0]).count("outside") == 2
    assert attach_to == "inner" or "forward" in [timer.name for timer in analyse("out").runs[0].ranks[0].timers]
