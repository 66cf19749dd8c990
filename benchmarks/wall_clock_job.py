"""One rank of one attempt at a job with planted activities: wall_clock_job.py PLAN

PLAN is JSON. The first rank appends what it really did to truth.txt, as an activity, its start and its end.
"""

import contextlib
import json
import os
import signal
import sys
import time
from types import SimpleNamespace

import torch
import torch.distributed as dist

plan = SimpleNamespace(**json.loads(sys.argv[1]))
RANK, STEP_SECONDS, EVALUATED_BATCHES = int(os.environ.get("RANK", 0)), 0.04, 40
CONFIG = {
    "profile_type": "dynamic",
    "static_param": {"save_path": "out"},
    "monitor": {"enable": True, "hang_seconds": plan.hang_seconds, "max_captures": 0},
}
steps_done = 0


def note(activity, start, end):
    with open("truth.txt", "a") as file:
        print(activity, start, end, file=file)


@contextlib.contextmanager
def doing(activity):
    start = time.time()
    yield
    if RANK == 0:
        note(activity, start, time.time())


def meet_fault(place):
    """A fault in a step is the last rank's. Only the first rank is sure to evaluate and to save."""
    is_mine = (plan.ranks - 1 if place == "step" else 0) == RANK
    if plan.fault and plan.fault_in == place and steps_done >= plan.fault_step and is_mine:
        note(plan.fault, time.time(), time.time())
        if plan.fault == "crash":
            raise ArithmeticError("planted")
        os.kill(os.getpid(), signal.SIGKILL) if plan.fault == "kill" else time.sleep(600)


def open_shards(_worker):
    time.sleep(plan.first_batch_seconds)


def training_loader():
    workers = int(plan.first_batch_seconds > 0)
    return torch.utils.data.DataLoader(torch.ones(plan.epoch_steps, 4), num_workers=workers, worker_init_fn=open_shards)


def evaluation_loader():
    return torch.utils.data.DataLoader(torch.ones(EVALUATED_BATCHES, 4))


class SlowToSave:
    def __reduce__(self):
        with doing("checkpoint"):
            meet_fault("checkpoint")
            time.sleep(plan.checkpoint_seconds)
        return int, ()


class Net(torch.nn.Linear):
    def forward(self, inputs):
        global steps_done
        with doing("training" if self.training else "evaluation"):
            meet_fault("step" if self.training else "evaluation")
            time.sleep(STEP_SECONDS if self.training else plan.evaluation_seconds / EVALUATED_BATCHES)
        steps_done += self.training
        return super().forward(inputs).sum()


def plain_loop():
    net = Net(4, 4)
    model = torch.nn.parallel.DistributedDataParallel(net) if plan.ranks > 1 else net
    optimizer, loader = torch.optim.SGD(model.parameters(), 0.01), training_loader()
    for _ in range(plan.epochs):
        for batch in loader:
            model(batch).backward()
            optimizer.step()
        if RANK == 0:
            with torch.no_grad():
                for batch in evaluation_loader():
                    net.eval()(batch)
            net.train()
            torch.save(SlowToSave(), "checkpoint.pt")


def lightning_trainer():
    import lightning

    from profiler.integrations.lightning import ProfilerCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(4, 4)

        def training_step(self, batch, _):
            return self.net(batch)

        validation_step = training_step

        def on_save_checkpoint(self, checkpoint):
            checkpoint["slow"] = SlowToSave()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    lightning.Trainer(
        devices=plan.ranks,
        strategy="ddp" if plan.ranks > 1 else "auto",
        accelerator="cpu",
        max_epochs=plan.epochs,
        callbacks=[ProfilerCallback(CONFIG)],
        logger=False,
        enable_progress_bar=False,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
    ).fit(Module(), training_loader(), evaluation_loader())


def transformers_trainer():
    import transformers

    from profiler.integrations.transformers import ProfilerCallback

    class Model(Net):
        def forward(self, inputs, labels):
            return {"loss": super().forward(inputs)}

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return self._as_dicts(training_loader())

        def get_eval_dataloader(self, _=None):
            return self._as_dicts(evaluation_loader())

        def save_model(self, output_dir, **_):
            os.makedirs(output_dir, exist_ok=True)
            if RANK == 0:
                torch.save(SlowToSave(), "checkpoint.pt")

        @staticmethod
        def _as_dicts(loader):
            loader.collate_fn = lambda rows: {"inputs": rows[0], "labels": rows[0]}
            return loader

    options = {
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "save_only_model": True,
        "prediction_loss_only": True,
    }
    arguments = transformers.TrainingArguments(
        "model", num_train_epochs=plan.epochs, report_to=[], use_cpu=True, disable_tqdm=True, **options
    )
    Trainer(Model(4, 4), arguments, train_dataset=[0], eval_dataset=[0], callbacks=[ProfilerCallback(CONFIG)]).train()


if __name__ == "__main__":
    torch.set_num_threads(1)
    if plan.ranks > 1 and plan.framework == "plain":
        dist.init_process_group("gloo")
    time.sleep(plan.startup_seconds)
    {"plain": plain_loop, "lightning": lightning_trainer, "transformers": transformers_trainer}[plan.framework]()
    if RANK == 0:
        note("end", time.time(), time.time())
