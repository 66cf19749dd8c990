"""Which calls the finder takes for steps, in loops of many shapes."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from benchmarks.program_habits import outcome_of
from profiler.integrations.step_finder import StepFinder

BATCH = torch.ones(2, 4)


class Count:
    """The kind and the number of steps, as a user of the finder comes to know them."""

    kind = None
    steps = 0

    def on_step(self):
        self.steps += 1

    def on_recount(self, recount):
        self.kind, self.steps = recount


@contextlib.contextmanager
def finding(step_on="auto", only=None, **options):
    count = Count()
    finder = StepFinder(step_on, only, count.on_step, count.on_recount, **options)
    try:
        yield count
    finally:
        finder.unwatch()


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, batch):
        return self.encode(batch)

    def encode(self, batch):
        for layer in self.layers:
            batch = layer(batch)
        return batch

    def generate(self, batch):
        for _ in range(7):
            batch = self(batch)
        return batch


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(4, 4)

    def forward(self, batch):
        for _ in range(5):
            batch = self.cell(batch)
        return batch


def repeat(action, times=10):
    return [action() for _ in range(times)]


def train(model, accumulated=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(10):
        repeat(lambda: model(BATCH).sum().backward(), accumulated)
        optimizer.step()


def accumulation():
    train(Stack(), accumulated=4)


def teacher_first():
    teacher = Stack()
    repeat(lambda: teacher(BATCH), 30)
    train(nn.Linear(4, 1))


def closures():
    model = Stack()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        loss = model(BATCH).square().sum()
        loss.backward()
        return loss

    repeat(lambda: optimizer.step(closure))


def by_hand_with_a_penalty():
    model = Stack()
    batch = BATCH.clone().requires_grad_()
    for _ in range(10):
        (slope,) = torch.autograd.grad(model(batch).sum(), batch, create_graph=True)
        slope.square().sum().backward()


def one_saliency_map():
    model = Stack()
    repeat(lambda: model(BATCH), 9)
    model(BATCH).sum().backward()


def built_anew():
    repeat(lambda: nn.Sequential(nn.Linear(4, 4))(BATCH))


def built_anew_and_kept():
    for model in repeat(Stack):
        model(BATCH)


def one_model_after_another():
    models = [nn.Linear(4, 4), nn.Linear(4, 2)]
    for model in models:
        for _ in range(5):
            model(BATCH)


def two_models_for_each_input():
    encoder = nn.Sequential(nn.Linear(4, 4))
    decoder = nn.Sequential(nn.Linear(4, 8))
    repeat(lambda: nn.Softmax(1)(decoder(encoder(BATCH))))


def through_forward():
    model = Recurrent()
    repeat(lambda: model.forward(BATCH))


def through_a_kept_forward():
    forward = Stack().forward
    repeat(lambda: forward(BATCH))


def through_encode():
    model = Stack()
    repeat(lambda: model.encode(BATCH))


def diffusion():
    text_encoder = nn.Linear(4, 8)
    denoiser = nn.Linear(4, 4)
    decoder = nn.Linear(4, 16)
    for _ in range(2):
        repeat(lambda: text_encoder(BATCH), 2)
        repeat(lambda: denoiser(BATCH), 5)
        decoder(BATCH)


def own_generate():
    model = Stack()
    model(BATCH)
    repeat(lambda: model.generate(BATCH))


def a_replica_for_each_thread():
    replicas = repeat(lambda: nn.Linear(4, 4), 2)
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for _ in range(5):
            first.submit(replicas[0], BATCH).result()
            second.submit(replicas[1], BATCH).result()


@pytest.mark.parametrize(
    ("loop", "kind"),
    [
        (accumulation, "optimizer"),
        (teacher_first, "optimizer"),
        (closures, "optimizer"),
        (by_hand_with_a_penalty, "backward"),
        (one_saliency_map, "forward"),
        (built_anew, "forward"),
        (built_anew_and_kept, "forward"),
        (one_model_after_another, "forward"),
        (two_models_for_each_input, "forward"),
        (through_forward, "forward"),
        (through_a_kept_forward, "forward"),
        (through_encode, "forward"),
        (diffusion, "forward"),
        (own_generate, "generate"),
        (a_replica_for_each_thread, "forward"),
    ],
)
def test_ten_rounds_of_a_loop_are_ten_steps(loop, kind):
    with finding() as count:
        loop()
    assert (count.kind, count.steps) == (kind, 10)


@pytest.mark.parametrize(
    ("step_on", "only", "expected"),
    [
        ("backward", None, ("backward", 40)),
        ("forward", None, ("forward", 40)),
        ("auto", "Stack", ("forward", 40)),
        ("auto", "0", ("optimizer", 10)),
        ("auto", "1", (None, 0)),
        ("generate", None, (None, 0)),
    ],
)
def test_flags_choose_the_steps(step_on, only, expected):
    with finding(step_on, only) as count:
        accumulation()
    assert (count.kind, count.steps) == expected


@pytest.mark.parametrize(("seconds", "expected"), [(0, ("forward", 20)), (600, (None, 0))])
def test_an_optimizer_that_never_steps_is_waited_for_only_so_long(seconds, expected):
    with finding(optimizer_seconds=seconds) as count:
        model = Stack()
        torch.optim.SGD(model.parameters(), 0.01)
        repeat(lambda: model(BATCH), 20)
    assert (count.kind, count.steps) == expected


@pytest.mark.parametrize(("earlier_steps", "expected"), [(0, ("backward", 303)), (10, ("optimizer", 58))])
def test_the_passes_of_one_very_long_closure_become_the_steps(earlier_steps, expected):
    class Searches(torch.optim.SGD):
        def step(self, closure, times):
            repeat(closure, times)

    with finding() as count:
        model = nn.Linear(4, 1)

        def closure():
            model(BATCH).sum().backward()

        first = torch.optim.Adam(model.parameters())
        repeat(lambda: (closure(), first.step()), earlier_steps)
        search = Searches(model.parameters(), 0.01)
        search.step(closure, 300)
        search.step(closure, 3)
    assert (count.kind, count.steps) == expected


@pytest.mark.filterwarnings("ignore")
def test_models_without_parameters_count_if_they_are_quantised_or_frozen():
    model = nn.Sequential(nn.Linear(4, 4)).eval()
    quantised = torch.ao.quantization.quantize_dynamic(copy.deepcopy(model), {nn.Linear})
    frozen = torch.jit.freeze(torch.jit.script(model))
    for hidden in (quantised, frozen):
        with finding() as count:
            for _ in range(10):
                hidden(BATCH)
        assert (count.kind, count.steps) == ("forward", 10)


@pytest.mark.parametrize(
    "habit",
    [
        "script",
        "trace",
        "trace_with_fx",
        "copy_and_save",
        "pickle_with_classes",
        "look_for_hooks",
        "fail_in_forward",
        pytest.param("export", marks=pytest.mark.slow),
        pytest.param("compile_whole", marks=pytest.mark.slow),
    ],
)
def test_a_model_that_is_run_through_forward_keeps_its_habits(habit):
    def outcome():
        torch.manual_seed(0)
        model = Recurrent()
        repeat(lambda: model.forward(BATCH), 3)
        return outcome_of(habit, model, torch.optim.SGD(model.parameters(), 0.01), BATCH)

    with finding() as count:
        observed = outcome()
    plain = outcome()
    assert count.steps >= 3
    # TorchScript numbers the classes that it compiles.
    assert observed.partition("graph(")[0] == plain.partition("graph(")[0]
