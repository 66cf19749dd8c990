"""Steps on a device, from built traces: when they end, why the device idles, and what its kernels waste."""

import pytest
from built_traces import event, launch, step, write
from support import cli

from profiler import analyse
from profiler.trace import classify

H100 = {"deviceProperties": [{"name": "NVIDIA H100 80GB HBM3"}]}


def capture_of(events, **metadata):
    return analyse(write("t.json", events, **metadata)).captures[0]


def lost(capture):
    """Each finding's time. Its fix saves a part of that."""
    assert all(0 < finding.gain_us <= finding.share * capture.step_us + 1 for finding in capture.findings)
    return {finding.id: round(finding.share * capture.step_us) for finding in capture.findings}


def matmul(ts, kernel, length, size, dtype="c10::BFloat16"):
    events = launch("aten::mm", ts, kernel, ts + 10, length)
    events[0]["args"] = {"Input Dims": [[size, size]] * 2, "Input type": [dtype] * 2}
    return events


def test_a_step_ends_with_its_kernels_and_leftovers_are_not_its_own():
    leftover = event("gemm", 1000, 30_000, "kernel", tid=7, pid=0, correlation=0)
    own = [
        one
        for at in range(3)
        for one in (
            step(at, 1000 + at * 5000, 5000),
            *launch("aten::mm", 1100 + at * 5000, "gemm", 31_000 + at * 50_000, 50_000),
        )
    ]
    capture = capture_of([leftover, *own])
    assert (capture.step_us, [part.cause for part in capture.critical_path], capture.findings) == (
        50_000,
        ["compute"],
        [],
    )
    assert "Most of it is computation (100%)" in capture.verdict


def test_phases_follow_kernels_to_their_launch_and_a_harmless_wait_is_no_finding():
    capture = capture_of(
        [
            step(1, 1000, 100_000),
            *launch("aten::mm", 1000, "gemm", 1010, 30_000),
            *launch("autograd::engine::evaluate_function: MmBackward0", 3000, "gemm", 31_010, 69_980),
            event("aten::item", 5000, 96_000),
            event("cudaStreamSynchronize", 5001, 95_998, "cuda_runtime"),
        ]
    )
    breakdown = capture.ranks[0].breakdown
    assert (breakdown.forward_us, breakdown.backward_us) == pytest.approx((30_000, 70_000), abs=30)
    assert not capture.findings and "aten::item" in capture.notes[-1]


def test_a_copy_to_the_host_blocks_it():
    events = [step(1, 1000, 100_000)]
    for start in range(1000, 101_000, 10_000):
        copy = launch("aten::to", start + 20, "Memcpy DtoH (Device -> Pageable)", start + 6010, 5, "gpu_memcpy")
        copy[0]["dur"], copy[1]["dur"], copy[1]["name"] = 6000, 5995, "cudaMemcpyAsync"
        events += [*launch("aten::mm", start, "gemm", start + 10, 6000), *copy]
    capture = capture_of(events)
    assert lost(capture) == {"host_sync": pytest.approx(40_000, rel=0.01)}
    assert "aten::to" in capture.findings[0].evidence[0]


@pytest.mark.parametrize(("call", "cause"), [("cudaFree", "allocator"), ("cuModuleLoadData", "startup")])
def test_calls_that_keep_the_device_idle(call, cause):
    events = [
        step(1, 1000, 100_000),
        event(call, 1000, 60_000, "cuda_runtime"),
        *launch("aten::mm", 61_000, "gemm", 61_010, 39_990),
    ]
    assert lost(capture_of(events)) == {cause: 60_000}


def test_kernels_that_only_an_external_id_links_and_misaligned_sizes():
    events = [step(1, 1000, 2010), *matmul(1000, "sm90_gemm", 2000, 4097)]
    for one in events[2:]:
        one["args"] = {"External id": 83}
    capture = capture_of(events, **H100)
    assert (capture.ranks[0].kernels[0].shapes, list(lost(capture))) == (
        "[[4097, 4097], [4097, 4097]]",
        ["slow_matmul"],
    )
    assert capture.findings[0].fix == "pad_sizes" and "4097" in capture.findings[0].message


def test_a_healthy_job_is_told_its_kernels_and_its_share_of_the_peak():
    capture = capture_of([step(1, 1000, 2010), *matmul(1000, "sm90_gemm", 2000, 8192)], **H100)
    assert not capture.findings
    printed = cli("analyse", "t.json").stdout
    assert all(text in printed for text in ("matmul 100%", "547 TFLOP/s", "MFU of 55.3%", "[8192, 8192]", "sm90_gemm"))
    slow = capture_of([step(1, 1000, 60_010), *matmul(1000, "ampere_sgemm_128x64_nn", 60_000, 8192, "float")], **H100)
    assert slow.findings[0].fix == "mixed_precision"


@pytest.mark.parametrize(
    ("kernels", "time", "advice"),
    [
        (["gemm", *["elementwise_kernel"] * 4], 3000, "torch.compile"),
        (["gemm", "elementwise_kernel", "softmax", "elementwise_kernel", "gemm"], 5000, "scaled_dot_product"),
    ],
)
def test_unfused_kernels(kernels, time, advice):
    events = [
        one
        for at, name in enumerate(kernels)
        for one in launch("aten::op", 1000 + at * 20, name, 1010 + at * 1000, 1000)
    ]
    capture = capture_of([step(1, 1000, 5010), *events])
    assert lost(capture) == {"unfused": time} and advice in capture.findings[0].advice
    assert capture.critical_path[0].cause == "compute"


def test_compiled_code_with_small_kernels_is_told_to_use_graphs():
    events = [
        one
        for at in range(1000, 21_000, 50)
        for one in launch("triton_poi_fused_0", at, "triton_poi_fused_0", at + 8, 2)
    ]
    (finding,) = capture_of([step(1, 1000, 20_000), *events]).findings
    assert (finding.id, finding.fix) == ("small_ops", "cuda_graphs")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(...)", True),
        ("void vllm::cross_device_reduce_1stage<__half, 8>(...)", True),
        ("void deep_ep::intranode::dispatch<8, 768>(...)", True),
        ("void c10d::symmetric_memory::one_shot_all_reduce_kernel<float>(...)", True),
        ("ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<4096ul>)", True),
        ("void at::native::reduce_kernel<512, 1>(...)", False),
        ("void moe::combine_kernel<float>(...)", False),
    ],
)
def test_communication_kernels(name, expected):
    assert bool(classify.is_communication_kernel(name)) == expected


def test_work_on_the_host_that_leaves_the_device_idle_is_a_finding():
    capture = capture_of(
        [step(1, 1000, 100_000), event("aten::sort", 1000, 93_000), *launch("aten::mm", 94_000, "gemm", 94_010, 6990)]
    )
    assert lost(capture) == {"host_compute": 93_000} and "aten::sort" in capture.findings[0].evidence[0]


def test_a_straggler_among_traces_that_hold_only_kernels():
    for rank, length in enumerate((50_000, 80_000)):
        kernels = [("gemm", 1000, length), ("ncclKernel_AllReduce", 1000 + length, 82_000 - length)]
        write(f"job/rank{rank}.json", [step(1, 1000, 82_000), *(event(*one, "kernel", 7, 0) for one in kernels)], rank)
    assert [(one.id, one.ranks) for one in analyse("job").captures[0].findings] == [("straggler", [1])]


def test_marks_that_are_empty_or_repeated_do_not_count_as_steps():
    marks = [step(1, 1000, 50_000), step(1, 1000, 50_000), step(2, 51_000, 0), step(3, 51_000, 50_000)]
    capture = capture_of([*marks, event("aten::mm", 1000, 100_000)])
    assert (capture.step_us, capture.ranks[0].step_us) == (50_000, 50_000) and "Step marks" in capture.warnings[0]
