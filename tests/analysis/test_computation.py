"""Inside the computation: the roofline, better kernels, padding and recomputation."""

import pytest
import torch
from built_traces import event, launch, step, write
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from profiler import Profiler, analyse
from profiler.analysis.hardware import CpuRates, MeasuredCpu, gpu_rates, save_cpu_rates
from profiler.analysis.rank.operator_costs import cost_of
from profiler.trace.classify import kernel_precision

A100 = "NVIDIA A100-SXM4-80GB"
BF16 = "c10::BFloat16"


def on_gpu(*pieces, device=A100, mark=None):
    """Each piece is an operator, its shapes, their type, its kernel, and how long that takes."""
    events, now = [], 1100
    for at, (operator, shapes, dtype, kernel, length) in enumerate(pieces):
        own = launch(operator, 1000 + at * 12, kernel, now, length)
        own[0]["args"] = {"Input Dims": shapes, "Input type": [dtype] * len(shapes)} if shapes else {}
        events, now = events + own, now + length
    marks = [step(1, 1000, now - 1000), *([event(mark, 1000, now - 1000, "user_annotation")] if mark else [])]
    return analyse(write("t.json", [*marks, *events], deviceProperties=[{"name": device}])).captures[0]


def product(kernel, length, dtype=BF16, rows=8192):
    return "aten::mm", [[rows, 8192], [8192, 8192]], dtype, kernel, length


def on_cpu(action, model=None, **options):
    with Profiler({"static_param": {"save_path": "out", "start_step": 2, "end_step": 4, **options}}) as prof:
        if model:
            prof.attach(model)
        for _ in range(4):
            action()
            prof.step()
    return analyse("out").captures[-1]


def by_fix(capture):
    return {finding.fix: finding for finding in capture.findings}


def test_each_operator_is_set_against_its_own_limit_and_unknown_ones_are_not_judged():
    adding = "aten::add", [[1 << 28], [1 << 28]], BF16, "vectorized_elementwise_kernel", 1000
    capture = on_gpu(product("ampere_bf16_s16816gemm", 4400), adding, ("my::op", [[8]], BF16, "my_kernel", 2000))
    roofline = capture.ranks[0].roofline
    assert [(one.name, one.bound, one.share_of_limit) for one in roofline.operators] == [
        ("aten::mm", "compute", pytest.approx(2 * 8192**3 / 312e12 / 4400e-6, abs=0.001)),
        ("aten::add", "memory", pytest.approx(6 * 2**28 / 2.039e12 / 1000e-6, abs=0.001)),
    ]
    assert (roofline.unjudged, capture.findings) == ([("my_kernel", 2000)], [])
    assert capture.mfu == pytest.approx(2 * 8192**3 / 312e12 / (capture.step_us / 1e6), abs=0.001)
    assert all(text in capture.verdict for text in ("80% of the limit", "ampere_bf16_s16816gemm (4.4 ms)"))
    assert "27% of the computation" in capture.not_checked[0] and "my_kernel" in capture.not_checked[0]


def test_no_rate_is_given_where_most_matmuls_have_no_flops():
    capture = on_gpu(product("bf16_gemm", 4400), ("aten::convolution", None, "", "fprop_bf16", 9000))
    assert capture.mfu is None and not any("FLOP" in line for line in capture.notes)


@pytest.mark.parametrize(
    ("properties", "source", "teraflops", "terabytes"),
    [
        ({"name": "NVIDIA H800 PCIe"}, "data_sheet", 756, 2.0),
        ({"name": "NVIDIA A10G"}, "data_sheet", 70, 0.6),
        ({"name": "NVIDIA H20"}, "data_sheet", 148, 4.0),
        ({"name": "NVIDIA GB300"}, "data_sheet", 2500, 8.0),
        ({"name": "NVIDIA A100-SXM4-40GB MIG 3g.20gb"}, "data_sheet", 312 * 3 / 7, 1.555 / 2),
        ({"name": "NVIDIA H100 80GB HBM3 MIG 1g.20gb"}, "data_sheet", 989 / 7, 3.35 / 4),
        (
            {"name": "NVIDIA GeForce RTX 4090 Laptop GPU", "computeMajor": 8, "computeMinor": 9, "numSms": 76},
            "architecture",
            70,
            None,
        ),
    ],
)
def test_the_rates_of_devices(properties, source, teraflops, terabytes):
    rates = gpu_rates(properties)
    assert (rates.source, rates.flops_per_second["16-bit"]) == (source, pytest.approx(teraflops * 1e12, rel=0.01))
    assert rates.bytes_per_second == (terabytes and pytest.approx(terabytes * 1e12))


def test_a_device_that_is_not_known_is_said_to_be():
    capture = on_gpu(product("bf16_gemm", 4400), device="AMD Radeon 9")
    assert (capture.ranks[0].roofline.rates.source, capture.mfu) == ("best_seen", None)
    assert "limit" not in capture.verdict and "not in our table" in " ".join(capture.not_checked)


@pytest.mark.parametrize(
    ("kernel", "precision"),
    [
        ("volta_scudnn_128x64_relu_medium_nn_v1", "fp32"),
        ("fmha_cutlassF_f32_aligned_64x64_rf_sm80", "fp32"),
        ("Cijk_Ailk_Bljk_SB_MT128x64x16", "fp32"),
        ("cutlass_80_tensorop_s1688gemm_256x64_16x4_tn_align4", "tf32"),
        ("sm80_xmma_fprop_implicit_gemm_tf32f32_tf32f32_f32", "tf32"),
        ("cutlass_75_tensorop_bf16_s1688gemm_bf16_128x128_nn_align1", "16-bit"),
        ("nvjet_tst_64x64_64x16_2x1_v_bz_TNT", "16-bit"),
        ("sm90_xmma_gemm_e4m3bf16_e4m3f32_f32_tn_n", "fp8"),
        ("my_kernel", ""),
    ],
)
def test_precision_is_read_from_a_kernels_name(kernel, precision):
    assert kernel_precision(kernel) == precision


def test_fp32_gets_autocast_or_tf32_and_only_where_there_are_tensor_cores():
    fp32 = product("ampere_sgemm_128x64_nn", 60_000, "float")
    (finding,) = on_gpu(fp32).findings
    assert (finding.id, finding.fix, finding.alternative.fix) == ("slow_matmul", "mixed_precision", "tf32")
    assert 45_000 < finding.alternative.gain_us < finding.gain_us < 56_000
    assert on_gpu(fp32, device="Tesla V100-SXM2-32GB").findings[0].alternative is None
    assert list(by_fix(on_gpu(fp32, product("bf16_gemm", 90_000)))) == ["tf32"]
    assert not on_gpu(product("cutlass_80_tensorop_s1688gemm_align4", 9000, "float")).findings
    assert list(by_fix(on_gpu(("aten::convolution", None, "", "volta_scudnn_128x64", 9000)))) == ["mixed_precision"]


@pytest.mark.parametrize(
    ("operator", "kernel", "fixes"),
    [
        ("aten::convolution", "cudnn::ops::nchwToNhwcKernel<__half>", ["channels_last"]),
        ("aten::index", "vectorized_gather_kernel<16, long>", ["avoid_gather"]),
        ("aten::cat", "CatArrayBatchedCopy<c10::Half>", ["remove_copies"]),
        ("aten::embedding", "vectorized_gather_kernel<16, long>", []),
    ],
)
def test_kernels_that_only_move_data(operator, kernel, fixes):
    capture = on_gpu(product("bf16_gemm", 4400), (operator, None, "", kernel, 3000))
    assert [(one.id, one.fix) for one in capture.findings] == [("copies", fix) for fix in fixes]


def test_a_classifiers_softmax_is_no_attention():
    softmax = "aten::_softmax", None, "", "softmax_bf16", 5000
    batched = "aten::bmm", None, "", "bf16_gemm", 2000
    assert list(by_fix(on_gpu(batched, softmax, batched))) == ["fused_attention"]
    assert not on_gpu(product("bf16_gemm", 4400), softmax, product("bf16_gemm", 4400)).findings


def test_decoding_few_tokens_is_told_what_a_larger_batch_gives():
    def decoding(rows, length):
        return on_gpu(*[product("bf16_gemm", length, rows=rows)] * 8, mark="execute_context_0(0)_generation_2(2)")

    capture = decoding(2, 80)
    (finding,) = capture.findings
    assert (finding.fix, finding.during, finding.gain_us, capture.best_step_us) == (
        "larger_batch",
        "decode",
        0,
        capture.step_us,
    )
    assert "8 sequences" in finding.advice and "times the tokens a second" in finding.saving
    assert {part.during for part in capture.critical_path} == {"decode"}
    assert not decoding(512, 300).findings


def test_prefill_and_decode_are_kept_apart():
    events = [
        event("execute_context_1(9)_generation_0(0)", 1000, 50_000, "user_annotation"),
        *launch("aten::mm", 1000, "ampere_sgemm_128x64", 1010, 49_990),
        event("execute_context_0(0)_generation_1(1)", 51_000, 10_000, "user_annotation"),
        *launch("aten::mm", 51_000, "bf16_gemm", 51_010, 9_990),
    ]
    capture = analyse(write("t.json", events)).captures[0]
    assert [(part.during, round(part.time_us, -3)) for part in capture.critical_path[:2]] == [
        ("prefill", 25_000),
        ("decode", 5000),
    ]
    assert capture.findings[0].during == "prefill" and "0% of decode" in capture.findings[0].message


@pytest.mark.parametrize("origin", ["an eager run", "its capture"])
def test_a_graphs_kernels_get_their_operators(origin):
    events = [event("cudaStreamBeginCapture", 900, 5, "cuda_runtime")] * (origin == "its capture")
    for at, rows in enumerate((4096, 8192)):
        own = launch("aten::mm", 1000 + at * 20, "bf16_gemm", 1100 + at * 5000, 5000)
        own[0]["args"] = {"Input Dims": [[rows, 8192], [8192, 8192]], "Input type": [BF16] * 2}
        events += own if origin == "an eager run" else own[:2]
    events += [event("cudaStreamEndCapture", 1050, 5, "cuda_runtime")] * (origin == "its capture")
    for link, start in ((-2 % 10**6, 20_000), (-3 % 10**6, 30_000)):
        events.append(event("cudaGraphLaunch", start, 5, "cuda_runtime", correlation=link))
        events += [
            event("bf16_gemm", start + 10 + at * 4900, 4900, "kernel", 7, 0, correlation=link) for at in range(2)
        ]
    capture = analyse(write("t.json", [step(1, 20_000, 20_000), *events], deviceProperties=[{"name": A100}])).captures[
        0
    ]
    assert capture.ranks[0].roofline.model_flops == 2 * 2 * (4096 + 8192) * 8192**2
    assert capture.ranks[0].kernels[0].operator == "aten::mm"


def test_a_slow_first_call_counts_for_the_models_flops():
    shapes = {"Input Dims": [[512, 512], [512, 512]], "Input type": ["float"] * 2}
    events = [step(1, 1000, 60_000), event("aten::mm", 1000, 50_000, **shapes)]
    for number in (2, 3):
        began = 41_000 + 10_000 * number
        events += [step(number, began, 10_000), event("aten::mm", began, 5000, **shapes)]
    capture = analyse(write("t.json", events)).captures[0]
    assert "startup" in [part.cause for part in capture.critical_path]
    assert capture.ranks[0].roofline.model_flops == 2 * 512**3


def test_a_matmul_counts_although_its_thread_was_held_up_in_the_layer_around_it():
    shapes = {"Input Dims": [[512, 512], [512, 512]], "Input type": ["float"] * 2}
    events = [step(1, 1000, 20_000), event("aten::linear", 1000, 17_000), event("aten::mm", 15_000, 3000, **shapes)]
    assert analyse(write("t.json", events)).captures[0].ranks[0].roofline.model_flops == 2 * 512**3


def test_the_models_flops_are_torchs_without_what_is_recomputed():
    model, inputs = nn.Sequential(nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU()), torch.randn(512, 512)
    with FlopCounterMode(display=False) as counter:
        model(inputs).sum().backward()
    save_cpu_rates(MeasuredCpu(*[CpuRates({"fp32": 1e12}, 1e11)] * 2))
    capture = on_cpu(lambda: checkpoint(model, inputs, use_reentrant=False).sum().backward())
    roofline = capture.ranks[0].roofline
    assert roofline.model_flops == pytest.approx(counter.get_total_flops())
    assert roofline.rates.source == "measured" and capture.mfu > 0


@pytest.mark.parametrize(
    ("name", "shapes", "flops"),
    [
        ("aten::_scaled_mm_v2", [[8, 16], [16, 32]], 2 * 8 * 16 * 32),
        ("aten::_scaled_grouped_mm_v2", [[64, 8], [4, 8, 16]], 2 * 64 * 8 * 16),
        ("aten::_flash_attention_forward", [[2, 16, 3, 8]] * 3, 4 * 2 * 3 * 16 * 16 * 8),
        ("flash_attn::_flash_attn_backward", [[2, 16, 3, 8]] * 4, 10 * 2 * 3 * 16 * 16 * 8),
    ],
)
def test_flops_of_operators_that_need_a_gpu(name, shapes, flops):
    assert cost_of(name, str(shapes).encode()).flops == flops


_JSON = st.recursive(
    st.integers(-2, 2**70) | st.sampled_from(['"float"', '"True"', '"[0]"', "null"]),
    lambda inner: st.lists(inner, max_size=12).map(lambda items: f"[{','.join(map(str, items))}]"),
)


@given(
    st.sampled_from(
        [
            "aten::addmm",
            "aten::convolution",
            "aten::convolution_backward",
            "aten::_flash_attention_forward",
            "aten::add",
        ]
    ),
    st.lists(_JSON, min_size=1, max_size=4),
)
def test_damaged_inputs_give_no_cost_and_no_error(name, parts):
    cost = cost_of(name, "\x01".join(map(str, parts)).encode())
    assert cost is None or abs(cost.flops) < float("inf")


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_waste_only_with_memory_to_spare(reentrant, monkeypatch):
    layers, inputs = [nn.Linear(512, 512) for _ in range(3)], torch.randn(1024, 512, requires_grad=True)
    inner = nn.Sequential(*layers, nn.Tanh())

    def once(inputs):
        return checkpoint(inner, inputs, use_reentrant=reentrant)

    def twice(inputs):
        return checkpoint(lambda inputs: once(inputs).tanh(), inputs, use_reentrant=reentrant)

    assert on_cpu(lambda: once(inputs).sum().backward()).ranks[0].recomputation.repeated == 0
    assert analyse("out").captures[-1].ranks[0].symptoms["recomputation"].savings[0].fix == "remove_checkpointing"
    doubled = on_cpu(lambda: twice(inputs).sum().backward(), save_path="out/z").ranks[0]
    assert (doubled.recomputation.repeated, doubled.symptoms["recomputation"].savings[0].fix) == (
        0.5,
        "checkpoint_once",
    )
    monkeypatch.setattr("profiler.capture.recorders.kineto._spare_bytes", lambda _: 1000)
    full = on_cpu(lambda: once(inputs).sum().backward(), save_path="out/zz")
    assert "recomputation" not in {one.id for one in full.findings} and "checkpointing takes" in " ".join(full.notes)


def test_a_gradient_penalty_is_no_recomputation():
    model, inputs = nn.Sequential(nn.Linear(256, 256), nn.Tanh()), torch.randn(256, 256, requires_grad=True)
    capture = on_cpu(lambda: torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)[0].norm().backward())
    assert capture.ranks[0].recomputation is None


class Texts(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layer = nn.Embedding(9, 512), nn.Linear(512, 2048)

    def forward(self, input_ids, attention_mask):
        return self.layer(self.embed(input_ids)).sum()


@pytest.mark.parametrize("seen_in", ["the model", "a loader"])
def test_padding_is_counted_and_no_token_is_stored(seen_in):
    mask, model = (torch.arange(160) < torch.tensor([[20], [10], [5], [5]])).long(), Texts()
    batches = iter(torch.utils.data.DataLoader([{"input_ids": mask * 7, "attention_mask": mask}] * 9, batch_size=None))
    if seen_in == "a loader":
        capture = on_cpu(lambda: model(**next(batches)).backward())
    else:
        capture = on_cpu(lambda: model(mask * 7, mask).backward(), nn.Sequential(model))
    assert [(one.rows, one.width, one.longest, one.real) for one in capture.ranks[0].masks] == [(4, 160, 20, 40)] * 2
    finding = by_fix(capture)["pad_to_longest"]
    assert (finding.id, finding.alternative.fix) == ("padding", "pack_sequences")
    assert finding.where.startswith("test_computation.py") and finding.alternative.gain_us > finding.gain_us
    assert not model._forward_pre_hooks


def test_a_mask_that_is_changed_in_place_is_not_counted():
    mask, model = torch.ones(4, 160, dtype=torch.long), Texts()

    def action():
        model(mask.fill_(1), mask).backward()
        mask[:, 10:] = 0

    assert not on_cpu(action, model).ranks[0].masks


def test_a_batch_without_padding_has_no_finding_for_it():
    mask, model = torch.ones(4, 160, dtype=torch.long), Texts()
    capture = on_cpu(lambda: model(mask, mask).backward(), model)
    assert capture.ranks[0].masks and "padding" not in capture.ranks[0].symptoms


@pytest.mark.parametrize(("layout", "is_told"), [(torch.contiguous_format, True), (torch.channels_last, False)])
def test_the_layout_of_convolutions_on_a_cpu(layout, is_told):
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.MaxPool2d(2), nn.Conv2d(32, 32, 3)).to(memory_format=layout)
    images = torch.randn(16, 3, 64, 64).contiguous(memory_format=layout)
    assert ("layout" in on_cpu(lambda: model(images).sum().backward()).ranks[0].symptoms) == is_told


@pytest.mark.parametrize(("dropout", "is_told"), [(0.0, True), (0.1, False)])
def test_attention_by_hand_on_a_cpu_is_told_only_where_the_fused_kernel_would_run(dropout, is_told):
    heads = torch.randn(2, 4, 256, 32, requires_grad=True)
    capture = on_cpu(
        lambda: (nn.functional.dropout((heads @ heads.mT / 6).softmax(-1), dropout) @ heads).sum().backward()
    )
    assert ("attention" in capture.ranks[0].symptoms) == is_told


def test_a_slow_view_does_not_hide_attention_on_a_cpu():
    lengths = {"aten::bmm": 3000, "aten::_softmax": 9000, "aten::expand": 40}
    events, at = [step(1, 1, 15_200)], 10
    for name in ("aten::bmm", "aten::_softmax", "aten::expand", "aten::bmm"):
        events.append(event(name, at, lengths[name]))
        at += lengths[name] + 1
    assert [finding.fix for finding in analyse(write("t.json", events)).captures[0].findings] == ["fused_attention"]


@pytest.mark.parametrize(("small_between", "is_chain"), [(2, True), (200, False)])
def test_small_operators_that_lost_their_core_are_no_chain_to_fuse(small_between, is_chain):
    events, at = [], 1000
    for length in ([5000] + [2] * small_between) * 8:
        events.append(event("aten::neg", at, length))
        at += length + 1
    (capture,) = analyse(write("trace.json", [step(1, 1000, at - 1000), *events])).captures
    assert any(one.id == "unfused" for one in capture.findings) == is_chain
