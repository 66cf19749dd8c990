"""What a kernel or an operator does, and in which precision, as far as its name says."""

import functools
import re

# In each table, the first pattern that is found in the name decides.
_KERNEL_KINDS = {
    "layout": r"nchwToNhwc|nhwcToNchw|^batched_transpose_|cudnn::\S*tensorTransformGeneric|^transpose_N[CH]",
    "other": r"reshape_and_cache|flashinfer::(?!.*(Prefill|Decode|MLA))|quantize_with",
    "attention": r"flash|fmha|attention|attn|sdpa",
    "dropout": r"dropout",
    "fused": r"^triton_(poi|red|per)_|multi_tensor_apply|fused",
    "convolution": r"conv(?!ert)|[dw]grad|fprop|winograd|[sh]\d*cudnn|^igemm_|miopenSp3",
    "matmul": r"gemm|gemv|matmul|^bmm_|^Cijk_|nvjet|cutlass::Kernel|^triton_tem_",
    "log_softmax": r"log_?softmax|softmax_warp_\w+<[^(]*, true, (true|false)>",
    "softmax": r"softmax",
    "normalisation": r"(layer|batch|group|rms)_?norm|\bbn_",
    "indexing": r"embedding|index|gather|scatter",
    "elementwise": r"elementwise|CatArrayBatchedCopy",
    "pooling": r"pool",
    "reduction": r"reduce",
}
# A kernel's name lists its narrowest type somewhere, and fp32 as the type in which it adds up.
_KERNEL_PRECISIONS = {
    "fp8": r"e4m3|e5m2|fp8|float8|_[FB]8\w{0,4}_B|nvjet_(sm\d+_)?[qr][qr]",
    "narrower": r"int8|int4|_i8|imma|i88\d\d|i168\d\d|fp4|e2m1|marlin",
    "16-bit": r"bf16|fp?16|half|bfloat16|h(884|1688|16816)|hgemm|hcudnn|_(HHS|HSS|BBS|BSS|HB)_|nvjet_(sm\d+_)?[th]s",
    "tf32": r"tf32|tensorop_s1688|_S_MX_",
    "fp32": r"sgemm|scudnn|_simt_|ffma|f32f32_f32f32|fmha_cutlass\w_f32|_SB?_(?:Bias_|MT|B_)|_fp32_|<float",
}
_FUSIBLE = (
    r"r?sub|add|mul|div|neg|pow|r?sqrt|exp|log|log1p|abs|sin|cos|tanh|sigmoid|erf|relu|gelu|silu|square|reciprocal"
    r"|clamp|where|masked_fill|lerp|addcmul|addcdiv"
)
# Only operators that do the work themselves: `aten::addmm`, and not the `aten::linear` around it.
_OPERATOR_KINDS = {
    "matmul": r"aten::(b?mm|addb?mm|baddbmm|_addmm_activation|addmv_?|dot|_int_mm|_(scaled_)?(grouped_)?mm(_v2)?)",
    "convolution": r"aten::convolution(_backward)?",
    "attention": r"aten::_scaled_dot_product_(?!attention_math)\w+|aten::_(flash|efficient)_attention_(for|back)ward"
    r"|flash_attn(_3)?::_?flash_attn_(varlen_)?(for|back)ward",
    "softmax": r"aten::_(safe_)?softmax(_backward_data)?",
    "log_softmax": r"aten::_log_softmax(_backward_data)?",
    "normalisation": r"aten::(native_(layer|batch|group)|(cudnn|miopen)_batch|_fused_rms)_norm(_backward)?",
    "pooling": r"aten::(max|avg)_pool\dd(_with_indices)?(_backward)?",
    "elementwise": rf"aten::(({_FUSIBLE}|clamp_min|hardtanh|leaky_relu|threshold)(_|_backward)?|fill_|zero_)",
    "reduction": r"aten::(sum|mean|amax|linalg_vector_norm)",
    "copy": r"aten::copy_",
}
# A GPU runs these on its tensor cores, where their types allow.
HEAVY_KINDS = ("matmul", "convolution", "attention")

is_fusible_operator = re.compile(rf"aten::({_FUSIBLE})_?$").match
is_batched_product = re.compile(r"aten::(bmm|baddbmm)$").match
is_math_attention = re.compile(r"aten::_scaled_dot_product_attention_math").match
is_random_mask = re.compile(r"aten::bernoulli_?$").match
is_max_pool = re.compile(r"aten::max_pool2d(_with_indices)?$").match
is_batch_norm = re.compile(r"aten::native_batch_norm").match
is_gather = re.compile(r"aten::(index|index_select|gather|take_along_dim|repeat_interleave)$").match
# No backward formula calls these, so in a backward pass they are the forward pass again.
is_forward_only = re.compile(
    r"aten::(linear|conv\dd|conv_transpose\dd|(layer|batch|group|rms)_norm|scaled_dot_product_attention|einsum"
    r"|softmax|dropout|relu_?|gelu|silu)$"
).match
is_reentrant_checkpoint = re.compile(r"CheckpointFunction$").match
is_moving_kernel = re.compile(r"direct_copy_kernel|CatArrayBatchedCopy|gather|index_?(elementwise|Select)").search
is_misaligned_kernel = re.compile(r"_align[12](?!\d)").search
# Such a kernel says nothing of its inputs' type.
_is_generic_kernel = re.compile(r"^triton_|splitKreduce").search


@functools.lru_cache(maxsize=4096)
def kernel_kind(name: str) -> str:
    return _first_found(_KERNEL_KINDS, name) or "other"


@functools.lru_cache(maxsize=4096)
def kernel_precision(name: str) -> str:
    """`fp32`, `tf32`, `16-bit`, `fp8` or `narrower`. Empty where the name does not say."""
    return "" if _is_generic_kernel(name) else _first_found(_KERNEL_PRECISIONS, name)


@functools.lru_cache(maxsize=4096)
def operator_kind(name: str) -> str:
    return next((kind for kind, pattern in _OPERATOR_KINDS.items() if re.fullmatch(pattern, name)), "other")


def _first_found(patterns: dict[str, str], name: str) -> str:
    return next((key for key, pattern in patterns.items() if re.search(pattern, name, re.IGNORECASE)), "")


def only_wraps_a_product(name: str) -> bool:
    """Time of its own is time in which its thread had no core or no GIL. The operator inside it does the work."""
    return bool(re.fullmatch(r"aten::(linear|matmul|conv\dd)", name))
