"""Makes each observer raise in turn, before the call and after it, in a job that reaches all that a CPU can.

Each try is a fork. It prints the job's results, and how often each failure was logged.
"""

import io
import json
import logging
import os
import pickle
import sys
import tempfile
from collections import Counter

import torch
import torch.distributed as dist

from profiler import load_config
from profiler.capture.probes.probe import Probe
from profiler.integrations.run_orders import RunOrders
from profiler.integrations.stepper import Stepper

calls, observed, raised = Counter(), set(), set()


class Net(torch.nn.Linear):
    def forward(self, batch, attention_mask=None):
        calls["forward"] += 1
        return super().forward(batch)


class Optimizer(torch.optim.SGD):
    def step(self):
        calls["step"] += 1
        super().step()


def job():
    torch.manual_seed(0)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = Net(2, 2)
    model.weight.register_hook(lambda _: calls.update(["backward"]))
    optimizer = Optimizer(model.parameters(), 0.1)
    for step, batch in enumerate(torch.utils.data.DataLoader(torch.randn(16, 2), 2)):
        loss = model(batch).square().sum()
        loss.backward()
        dist.all_reduce(loss.detach(), async_op=True).wait()
        torch.save(model.state_dict(), io.BytesIO())
        optimizer.step()
        if step == 6:
            with torch.profiler.profile():
                torch.fx.symbolic_trace(torch.nn.ReLU())
    return loss.item()


def observe(probe, activity, observer, applies_to=None, real=Probe.observe):
    def failing(call):
        observed.add(activity)
        if (activity, "before") == victim:
            raised.add(activity)
            raise ZeroDivisionError
        yield from observer(call) or ()
        if (activity, "after") == victim:
            raised.add(activity)
            raise ZeroDivisionError

    return real(probe, activity, failing, applies_to)


def in_a_fork(step_on, is_profiled=True):
    with tempfile.TemporaryFile() as file:
        if not (child := os.fork()):
            logging.basicConfig(stream=(log := io.StringIO()))
            window = {"start_step": 3, "end_step": 5, "with_memory": True, "analyse_flag": False}
            config = load_config({"monitor": {"enable": True}, "static_param": window, "stop_timeout": 0.01})
            if is_profiled:
                stepper = Stepper(RunOrders(b"", step_on, None, True, ".", False), config)
            result = job()
            if is_profiled and stepper._profiler:
                stepper._profiler.stop()
            logged = log.getvalue().count("failed: ZeroDivisionError")
            os.write(file.fileno(), pickle.dumps(([result, dict(calls)], sorted(observed), len(raised), logged)))
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0, victim
        file.seek(0)
        return pickle.load(file)


torch.optim.SGD([torch.ones(1)])  # Its first use imports much.
Probe.observe, victim = observe, None
plain, tries = in_a_fork("auto", is_profiled=False)[0], {}
for step_on in ("auto", "forward"):
    victim = None
    for activity in in_a_fork(step_on)[1]:
        for victim in ((activity, "before"), (activity, "after")):
            if " ".join(victim) not in tries:
                result, _, times_raised, times_logged = in_a_fork(step_on)
                tries[" ".join(victim)] = [result == plain, times_raised, times_logged]
json.dump(tries, sys.stdout)
