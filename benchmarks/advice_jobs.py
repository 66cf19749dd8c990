"""Jobs as hurried people write them: advice_jobs.py NAME SIZE SECONDS [ADVICE]

SIZE, near 1, scales the job. With ADVICE, which is the text that we gave, the job has its fix applied.
"""

import copy
import gc
import itertools
import json
import math
import os
import random
import re
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

JOBS = {}


def needs(fix):
    def register(job):
        JOBS[job.__name__] = job, fix
        return job

    return register


def mlp(width, depth, classes=10):
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.LayerNorm(width), nn.GELU())]
    return nn.Sequential(*hidden, nn.Linear(width, classes))


class Training:
    """A classifier on one fixed batch, unless it is given others."""

    def __init__(self, width=512, depth=3, rows=256, model=None, optimizer=None):
        self.model = model or mlp(width, depth)
        self.optimizer = (optimizer or (lambda weights: torch.optim.SGD(weights, 1e-3)))(self.model.parameters())
        self.inputs, self.labels = torch.randn(rows, width), torch.randint(10, (rows,))

    def step(self, inputs=None, loss=F.cross_entropy, before_update=None):
        self.optimizer.zero_grad()
        outputs = self.model(self.inputs if inputs is None else inputs)
        loss(outputs, self.labels).backward()
        if before_update:
            before_update()
        self.optimizer.step()
        return outputs.detach()


def repeated(training, steps, **options):
    for _ in steps:
        training.step(**options)


@needs("fused_optimizer")
def adamw_on_many_small_layers(size, steps, advice):
    repeated(Training(64, round(40 * size), 32, optimizer=lambda w: torch.optim.AdamW(w, fused=bool(advice))), steps)


@needs("fused_optimizer")
def adam_on_wide_layers(size, steps, advice):
    repeated(Training(round(900 * size), 4, 32, optimizer=lambda w: torch.optim.Adam(w, fused=bool(advice))), steps)


@needs("fused_optimizer")
def adamw_on_a_transformer(size, steps, advice):
    layer = nn.TransformerEncoderLayer(128, 4, 512, 0)
    model = nn.Sequential(nn.TransformerEncoder(layer, round(6 * size), enable_nested_tensor=False), nn.Linear(128, 10))
    repeated(Training(128, rows=48, model=model, optimizer=lambda w: torch.optim.AdamW(w, fused=bool(advice))), steps)


@needs("batch_operators")
def accuracy_in_a_loop(size, steps, advice):
    training, correct = Training(256, rows=round(700 * size)), 0
    for _ in steps:
        outputs = training.step()
        if advice:
            correct += (outputs.argmax(1) == training.labels).sum().item()
        else:
            for row in range(len(outputs)):
                correct += int(outputs[row].argmax() == training.labels[row])


@needs("batch_operators")
def loss_of_each_sample(size, steps, advice):
    def one_by_one(outputs, labels):
        return sum(-outputs[row].log_softmax(0)[labels[row]] for row in range(len(outputs))) / len(outputs)

    repeated(Training(rows=round(200 * size)), steps, loss=F.cross_entropy if advice else one_by_one)


@needs("batch_operators")
def confusion_matrix_in_a_loop(size, steps, advice):
    training, counts = Training(384, rows=round(500 * size)), torch.zeros(10, 10)
    for _ in steps:
        guesses = training.step().argmax(1)
        if advice:
            counts += torch.bincount(training.labels * 10 + guesses, minlength=100).view(10, 10)
        else:
            for label, guess in zip(training.labels, guesses, strict=True):
                counts[label, guess] += 1


@needs("foreach_operators")
def moving_average_of_weights(size, steps, advice):
    training = Training(48, round(40 * size), 16)
    weights, averages = list(training.model.parameters()), list(copy.deepcopy(training.model).parameters())
    for _ in steps:
        training.step()
        with torch.no_grad():
            if advice:
                torch._foreach_lerp_(averages, weights, 0.01)
            else:
                for average, weight in zip(averages, weights, strict=True):
                    average.copy_(0.99 * average + 0.01 * weight)


@needs("foreach_operators")
def gradient_norm_by_hand(size, steps, advice):
    training, norms = Training(48, round(40 * size), 16), []

    def note_norm():
        gradients = [weight.grad for weight in training.model.parameters()]
        if advice:
            norms.append(torch.stack(torch._foreach_norm(gradients)).norm().item())
        else:
            norms.append(sum((gradient**2).sum().item() for gradient in gradients) ** 0.5)

    repeated(training, steps, before_update=note_norm)


class Samples(Dataset):
    def __init__(self, prepare):
        self.prepare, self.row = prepare, torch.randn(512)

    def __len__(self):
        return 10**7

    def __getitem__(self, index):
        self.prepare()
        return self.row


def from_a_loader(prepare, workers, steps, advice):
    training = Training()
    workers = int(re.search(r"num_workers=(\d+)", advice)[1]) if advice else workers
    batches = DataLoader(Samples(prepare), 8, num_workers=workers, persistent_workers=workers > 0)
    for _, batch in zip(steps, batches, strict=False):
        training.step(batch.repeat(32, 1))


@needs("loader_workers")
def slow_storage_without_workers(size, steps, advice):
    from_a_loader(lambda: time.sleep(0.002 * size), 0, steps, advice)


@needs("loader_workers")
def slow_storage_with_one_worker(size, steps, advice):
    from_a_loader(lambda: time.sleep(0.005 * size), 1, steps, advice)


@needs("loader_workers")
def augmentation_in_python(size, steps, advice):
    from_a_loader(lambda: [random.gauss(0, 1) for _ in range(round(3000 * size))], 0, steps, advice)


def from_text(encode, steps, advice):
    training = Training()
    prepared = [torch.tensor(encode(number)) for number in range(4)] if advice else None
    for step in steps:
        training.step(prepared[step % 4] if advice else torch.tensor(encode(step % 4)).float())


@needs("prepare_once")
def hashing_words_in_every_step(size, steps, advice):
    def encode(number):
        rows = [[0.0] * 512 for _ in range(256)]
        for row, word in itertools.product(range(256), range(round(120 * size))):
            rows[row][hash(f"{number} {row} {word}") % 512] += 1
        return rows

    from_text(encode, steps, advice)


@needs("prepare_once")
def parsing_csv_in_every_step(size, steps, advice):
    lines = [",".join(f"{random.random():.{round(4 * size)}f}" for _ in range(512)) for _ in range(256)]
    from_text(lambda _: [[float(cell) for cell in line.split(",")] for line in lines], steps, advice)


def with_chore(chore, steps, advice, training=None):
    training = training or Training()
    for step in steps:
        outputs = training.step()
        if not advice or step % 100 == 0:
            chore(outputs)


@needs("run_less_often")
def history_saved_in_every_step(size, steps, advice):
    history = [{"step": step, "loss": random.random()} for step in range(round(2500 * size))]

    def save(_):
        with open("history.json", "w") as file:
            json.dump(history, file, indent=2)

    with_chore(save, steps, advice)


@needs("shorten_sleep")
def metrics_sent_in_every_step(size, steps, advice):
    with_chore(lambda _: time.sleep(0.012 * size), steps, advice)


@needs("shorten_sleep")
def first_rank_logs_in_every_step(size, steps, advice):
    training = Training(model=nn.parallel.DistributedDataParallel(mlp(512, 3)))
    with_chore(lambda _: time.sleep(0.02 * size * (dist.get_rank() == 0)), steps, advice, training)


@needs("speed_up_python")
def class_weights_counted_in_python(size, steps, advice):
    labels = [random.randrange(10) for _ in range(round(100_000 * size))]

    def count():
        return [len(labels) / labels.count(label) for label in range(10)]

    kept = count()
    repeated(Training(), steps, loss=lambda *pair: F.cross_entropy(*pair, torch.tensor(kept if advice else count())))


@needs("freeze_gc")
def collecting_in_every_step(size, steps, advice):
    training = Training(rows=round(2500 * size))
    if advice:
        gc.freeze()
    for _ in steps:
        training.step()
        if not advice:
            gc.collect()


@needs("compile")
def many_tiny_layers(size, steps, advice):
    training = Training(32, round(14 * size), 16)
    training.model = compiled(training.model, advice)
    repeated(training, steps)


class Gated(nn.Linear):
    def forward(self, inputs):
        hidden = super().forward(inputs)
        hidden = 0.5 * hidden * (1 + torch.tanh(0.7979 * (hidden + 0.044715 * hidden**3)))
        return hidden / (hidden.square().mean(-1, keepdim=True) + 1e-6).sqrt()


@needs("compile")
def activation_and_norm_by_hand(size, steps, advice):
    training = Training(
        64, rows=round(3000 * size), model=nn.Sequential(Gated(64, 64), Gated(64, 64), nn.Linear(64, 10))
    )
    training.model = compiled(training.model, advice)
    repeated(training, steps)


def compiled(model, advice):
    return torch.compile(model, options={"cpp_wrapper": "cpp_wrapper" in advice}) if advice else model


@needs("remove_copies")
def cloning_the_data_in_every_step(size, steps, advice):
    training, data = Training(), torch.randn(round(12_000 * size), 512)
    for _ in steps:
        training.step((data if advice else data.clone())[:256])


@needs("bucket_collectives")
def all_reduce_for_each_gradient(size, steps, advice):
    training = Training(128, round(20 * size), 128)

    def reduce():
        gradients = [weight.grad for weight in training.model.parameters()]
        if advice:
            dist.all_reduce(bucket := torch.cat([gradient.flatten() for gradient in gradients]))
            for gradient, part in zip(gradients, bucket.split([one.numel() for one in gradients]), strict=True):
                gradient.copy_(part.view_as(gradient))
        else:
            for gradient in gradients:
                dist.all_reduce(gradient)

    repeated(training, steps, before_update=reduce)


@needs("fewer_threads")
def more_threads_than_cores(size, steps, advice):
    torch.set_num_threads(int(re.search(r"threads\((\d+)\)", advice)[1]) if advice else 8 * os.cpu_count())
    repeated(Training(256, 6, round(256 * size)), steps)


@needs("fused_optimizer")
def adagrad_on_an_embedding(size, steps, advice):
    model = nn.Sequential(nn.EmbeddingBag(round(40_000 * size), 64), mlp(64, 2))
    training = Training(model=model, optimizer=lambda w: torch.optim.Adagrad(w, fused=bool(advice)))
    repeated(training, steps, inputs=torch.randint(20_000, (256, 20)))


class Encoder(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True)
        self.embed, self.classify = nn.Embedding(100, width), nn.Linear(width, 10)
        self.layers = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)

    def forward(self, tokens):
        return self.classify(self.layers(self.embed(tokens), src_key_padding_mask=tokens == 0)[:, 0])


@needs("pad_to_longest")
def texts_padded_to_a_fixed_length(size, steps, advice):
    lengths = torch.randint(8, round(40 * size), (8,))
    tokens = (torch.arange(int(lengths.max()) if advice else 96) < lengths[:, None]).long()
    repeated(Training(rows=8, model=Encoder(128, 2)), steps, inputs=tokens)


@needs("remove_checkpointing")
def checkpointing_with_memory_to_spare(size, steps, advice):
    training = Training(rows=round(400 * size))
    layers = training.model
    if not advice:
        training.model = lambda inputs: checkpoint(layers, inputs, use_reentrant=False)
    repeated(training, steps)


class Attention(nn.Linear):
    is_fused = False

    def forward(self, inputs):
        query, key, value = super().forward(inputs).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        if self.is_fused:
            mixed = F.scaled_dot_product_attention(query, key, value)
        else:
            mixed = (query @ key.mT / query.shape[-1] ** 0.5).softmax(-1) @ value
        return mixed.transpose(1, 2).flatten(2).mean(1)


@needs("fused_attention")
def attention_by_hand(size, steps, advice):
    Attention.is_fused = bool(advice)
    training = Training(rows=2, model=nn.Sequential(Attention(128, 384), nn.Linear(128, 10)))
    repeated(training, steps, inputs=torch.randn(2, round(640 * size), 128))


@needs("channels_last")
def conv_net_with_channels_first(size, steps, advice):
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)

    layout = torch.channels_last if advice else torch.contiguous_format
    model = nn.Sequential(*block(3, 32), *block(32, 64), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    training = Training(rows=round(24 * size), model=model.to(memory_format=layout))
    repeated(training, steps, inputs=torch.randn(len(training.labels), 3, 32, 32).contiguous(memory_format=layout))


@needs("dynamic_shapes")
def compiled_again_for_each_batch_size(size, steps, advice):
    torch.compiler.config.recompile_limit = torch.compiler.config.accumulated_recompile_limit = 10_000
    model = torch.compile(nn.Linear(512, 512), backend="aot_eager", dynamic=bool(advice))
    training = Training(rows=round(800 * size))
    for step in steps:
        model(torch.ones(2 + step, 512))
        training.step()


def steps_for(seconds):
    """Ranks must end together, so they count steps of about 50 ms."""
    if dist.is_initialized() and seconds < math.inf:
        return range(round(seconds / 0.05))
    until = time.monotonic() + seconds
    return itertools.takewhile(lambda step: step < 15 or time.monotonic() < until, itertools.count())


ON_TWO_RANKS = ("first_rank_logs_in_every_step", "all_reduce_for_each_gradient")

if __name__ == "__main__":
    name, size, seconds, *advice = sys.argv[1:]
    torch.manual_seed(0)
    random.seed(0)
    torch.set_num_threads(1)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    JOBS[name][0](float(size), steps_for(float(seconds)), "".join(advice))
