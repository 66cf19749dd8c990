"""Each finding on a real job with the fault planted, and again without. GPU findings use built traces."""

import pytest
from built_traces import event, launch, step, write
from support import python, script, torchrun

from profiler import analyse

WORKLOAD = """
import gc
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(768, 768), torch.nn.ReLU(), torch.nn.Linear(768, 768))

class Data(torch.utils.data.Dataset):
    def __init__(self, delay):
        self.delay, self.batch = delay, torch.randn(1024, 768)
    def __len__(self):
        return 7
    def __getitem__(self, index):
        time.sleep(self.delay)
        return self.batch

def train(name, extra=lambda: None, delay=0, net=net, **options):
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    gc.collect()
    with make(2, 7, save_path=name, **options) as prof:
        for batch in torch.utils.data.DataLoader(Data(delay), batch_size=None):
            extra()
            net(batch).mean().backward()
            optimizer.step(), optimizer.zero_grad(), prof.step()
"""
ONE_RANK = """
for is_planted in (True, False):
    suffix = "" if is_planted else "-removed"
    train("data_loading" + suffix, delay=0.15 * is_planted)

    rows = list(torch.ones(20_000, 4))
    block = torch.stack(rows)
    train("small_ops" + suffix, (lambda: sum(rows * 8)) if is_planted else block.neg, level="level0")
    del rows

    big = torch.ones(4000, 4000)
    train("copies" + suffix, (lambda: [big.t().contiguous() for _ in range(8)]) if is_planted else big.t)

    garbage = [[] for _ in range(1_000_000)]
    train("gc_pause" + suffix, gc.collect if is_planted else lambda: None)
    del garbage

    torch._dynamo.reset()
    compiled, sizes = torch.compile(lambda x: x.sin() + 1, backend="aot_eager", dynamic=False), iter(range(2, 99))
    train("recompile" + suffix, lambda: compiled(torch.ones(next(sizes) if is_planted else 2)))

    kept = []
    keep = kept.append if is_planted else len
    train("memory_growth" + suffix, lambda: keep(torch.ones(300_000)), with_memory=True)
"""
TWO_RANKS = """
import torch.distributed as dist
dist.init_process_group("gloo")
ddp, is_second = torch.nn.parallel.DistributedDataParallel(net), dist.get_rank() == 1
big, square = torch.ones(40_000_000), torch.ones(1500, 1500)
train("data", delay=0.4 * is_second, net=ddp)
train("compute", lambda: is_second and [square @ square for _ in range(6)], net=ddp)
train("sleep", lambda: is_second or time.sleep(0.4), net=ddp)
train("communication", lambda: [dist.all_reduce(big) for _ in range(2)], net=ddp)
# Long steps that a busy test machine cannot skew: both ranks end each one at the same tick of the clock.
train("healthy", lambda: time.sleep(1 - time.time() % 1), net=ddp)
dist.barrier()
"""


def findings(path):
    return {finding.id: finding for finding in analyse(path).captures[0].findings}


@pytest.mark.alone
def test_faults_of_one_rank():
    python(script(WORKLOAD + ONE_RANK))
    for fault in ("data_loading", "small_ops", "copies", "gc_pause", "recompile", "memory_growth"):
        found = findings(fault)
        assert next(iter(found), None) == fault
        assert found[fault].advice
        assert found[fault].evidence
        assert findings(f"{fault}-removed") == {}


@pytest.mark.alone
def test_faults_across_ranks():
    python(*torchrun(2), script(WORKLOAD + TWO_RANKS))
    for folder, rank, cause in (("data", 1, "data_loading"), ("compute", 1, "forward"), ("sleep", 0, "other")):
        found = findings(folder)
        assert (found["straggler"].ranks, found["straggler"].cause) == ([rank], cause)
        assert "communication" not in found  # Waiting is not transfer.
    assert "aten::mm" in findings("compute")["straggler"].evidence[-1]
    assert next(iter(findings("communication"))) == "communication"
    assert findings("healthy") == {}


def busy_device(until):
    return launch("aten::mm", 1000, "gemm", 1010, until - 1010)


def with_syncs():
    events = []
    for start in range(1000, 101_000, 10_000):
        events += [
            *launch("aten::mm", start, "gemm", start + 10, 6000),
            event("aten::item", start + 20, 6000),
            event("cudaStreamSynchronize", start + 21, 5990, "cuda_runtime"),
        ]
    return events


GPU_FAULTS = {
    "host_sync": (with_syncs(), 0.599),
    "copies": (
        busy_device(61_000)
        + launch("aten::copy_", 2000, "Memcpy HtoD (Pageable -> Device)", 61_000, 40_000, "gpu_memcpy"),
        0.4,
    ),
    "small_ops": (
        [item for start in range(1000, 101_000, 20) for item in launch("aten::add", start, "add", start + 8, 2)],
        0.9,
    ),
    "communication": (
        busy_device(71_000) + launch("c10d::allreduce_", 2000, "ncclDevKernel_AllReduce", 51_000, 50_000, stream=8),
        0.3,
    ),
    "data_loading": ([*busy_device(51_000), event("enumerate(DataLoader)#x", 21_000, 80_000, "user_annotation")], 0.5),
}


@pytest.mark.parametrize("fault", GPU_FAULTS)
def test_gpu_faults_and_the_same_events_hidden_behind_compute(fault):
    events, share = GPU_FAULTS[fault]
    found = findings(write("planted.json", [step(1, 1000, 100_000), *events]))
    assert {name: finding.share for name, finding in found.items()} == {fault: pytest.approx(share, abs=0.002)}
    assert findings(write("hidden.json", [step(1, 1000, 100_000), *events, *busy_device(101_000)])) == {}


def test_a_gpu_straggler():
    for rank, compute in enumerate((50_000, 90_000, 50_000)):
        collective = launch(
            "c10d::allreduce_", 2000, "ncclKernel_AllReduce", 1010 + compute, 99_000 - compute, stream=8
        )
        write(f"job/rank{rank}.json", [step(1, 1000, 100_000), *busy_device(1010 + compute), *collective], rank, 3)
    found = findings("job")
    assert [(finding.id, finding.ranks, finding.share, finding.cause) for finding in found.values()] == [
        ("straggler", [1], 0.4, "device_compute")
    ]
