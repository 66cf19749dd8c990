"""Scripts with a habit that a profiler in their process could break. The argument names one."""

import argparse
import inspect
import os
import signal
import sys
import weakref


def train():
    import torch

    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(12):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    print("trained")


def waits_for_a_signal():
    train()
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
    os.kill(os.getpid(), signal.SIGUSR1)
    print(signal.sigwait({signal.SIGUSR1}).name)


def changes_its_folder():
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    train()
    print(os.listdir())


def imports_the_profiler_first():
    from profiler import Profiler

    print(Profiler.__name__)
    train()


def prints_its_help():
    import torch

    argparse.ArgumentParser(prog=torch.__name__).parse_args(["--help"])


def patches_before_torch():
    from gevent import monkey

    monkey.patch_all()
    train()


def patches_after_torch():
    import torch
    from gevent import monkey

    monkey.patch_all()
    print(torch.ones(1))
    train()


def looks_into_its_model():
    import torch

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 4)

        def forward(self, batch, mask=None):
            hidden = batch * 2
            alive = weakref.ref(hidden)
            result = self.layer(hidden)
            del hidden
            print(alive() is None)
            return result

    def parameters_of(model):
        return inspect.getfullargspec(model.forward).args, model.forward.__code__.co_argcount

    model = Model()
    with torch.no_grad():
        for _ in range(12):
            model.forward(torch.ones(4))
            print(parameters_of(model))


globals()[sys.argv[1]]()
