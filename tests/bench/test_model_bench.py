"""`profiler bench` on tiny models. The real ones are in test_real_models.py."""

import copy
import csv
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from support import cli

from profiler import ConfigError, ProfilerError, analyse
from profiler.bench.models import onnx_engine, torch_engines
from profiler.bench.models.model_under_test import ModelUnderTest
from profiler.bench.models.options import BenchOptions, load_options
from profiler.bench.models.sweep import Sweep

pytestmark = pytest.mark.slow

BERT = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
MODELS = {
    "classification": lambda: transformers.BertForSequenceClassification(transformers.BertConfig(**BERT)),
    "embedding": lambda: transformers.BertModel(transformers.BertConfig(**BERT)),
    "token-classification": lambda: transformers.BertForTokenClassification(transformers.BertConfig(**BERT)),
    "question-answering": lambda: transformers.BertForQuestionAnswering(transformers.BertConfig(**BERT)),
    "gpt": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=99, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    ),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=99, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    ),
}
DETAIL = (
    "engine,version,providers,device,precision,optimizer,io_binding,model_name,inputs,threads,batch_size,"
    "sequence_length,custom_layer_num,datetime,test_times,QPS,average_latency_ms,latency_variance,"
    "latency_90_percentile,latency_95_percentile,latency_99_percentile"
)


def saved(kind, folder="model"):
    torch.manual_seed(0)
    MODELS[kind]().save_pretrained(folder)
    return folder


def sweep(kind="embedding", **flags):
    return list(
        Sweep(load_options(None, {"model": saved(kind), "warmup": 0, "nb_measures": 2, **flags})).rows(lambda row: None)
    )


@pytest.mark.parametrize("kind", ["classification", "token-classification", "question-answering", "gpt", "t5"])
def test_each_task_is_exported_checked_and_timed(kind):
    rows = sweep(kind, backend="onnx", batch_size=[1, 2, 4], seq_len=[1, 8, 32])
    assert [(row.engine, row.error, row.batch_size, row.sequence_length) for row in rows] == [
        ("torch", None, 2, 8),
        ("onnxruntime", None, 2, 8),
    ]
    assert rows[1].task == ("text-generation" if kind in ("gpt", "t5") else kind)
    assert rows[1].max_difference < 1e-4


def test_a_sweep_keeps_its_finished_rows_and_writes_every_format():
    model = saved("embedding", "=模型")
    common = ["bench", "--model", model, "--warmup", 1, "--nb-measures", 5, "--nb-threads", 1, "--output", "out"]
    result = cli(
        *common,
        "--backend",
        "onnx",
        "tensorrt",
        "--quantization",
        "--batch-sizes",
        1,
        2,
        "--io-binding",
        "--layers",
        2,
        "--optimization-level",
        "basic",
        status=1,
    )
    assert "TensorrtExecutionProvider is not in this build" in result.stdout
    assert "[12/12]" in result.stderr
    Path("more.yaml").write_text("seq-len: 4\nprecision: [bf16]\n")
    assert len(json.loads(cli(*common, "--config", "more.yaml", "--json").stdout)["rows"]) == 1

    rows = json.loads(Path("out/results.json").read_text())["rows"]
    assert [bool(row["error"]) for row in rows] == [False] * 8 + [True] * 4 + [False]
    assert rows[0]["machine"]["processor"]
    text = Path("out/detail.csv").read_text()
    assert (text.splitlines()[0], text.count("model_name")) == (DETAIL, 1)
    details = list(csv.DictReader(text.splitlines()))
    assert (len(details), details[0]["model_name"], details[0]["custom_layer_num"]) == (9, "'=模型", "2")
    assert float(details[1]["QPS"]) == pytest.approx(2000 / float(details[1]["average_latency_ms"]), rel=1e-4)
    assert float(details[1]["latency_variance"]) == pytest.approx(rows[1]["measurement"]["std_ms"] ** 2, rel=1e-4)
    summary = list(csv.DictReader(Path("out/summary.csv").read_text().splitlines()))
    assert (len(summary), list(summary[0])[-4:]) == (5, ["threads", "b1_s4", "b1_s16", "b2_s16"])
    assert summary[0]["b2_s16"] == details[1]["average_latency_ms"]
    assert Path("out/latency.png").read_bytes().startswith(b"\x89PNG")
    assert {path.name for path in Path("out").rglob("*.onnx")} == {"model-fp32.onnx", "model-int8.onnx"}


def test_trace_leads_from_each_engines_row_to_its_profile():
    rows = sweep(backend="compile onnx", trace=True)
    assert [row.error for row in rows] == [None] * 3
    found = [" ".join(operator.name for operator in analyse(row.trace).captures[0].ranks[0].operators) for row in rows]
    assert ["aten::linear" in found[0], "Compiled" in found[1], "kernel_time" in found[2]] == [True] * 3


def test_an_engine_that_ignores_padding_fails_unless_atol_allows_it(monkeypatch):
    monkeypatch.setattr(
        torch_engines.CompiledEngine,
        "_module_for",
        lambda self, shape: lambda ids, mask, *rest: self._module(ids, torch.ones_like(mask), *rest),
    )
    good, wrong = sweep(backend="compile", batch_size=4)
    assert (good.error, wrong.measurement) == (None, None)
    assert "Wrong output" in wrong.error
    assert sweep(backend="compile", batch_size=4, atol=2)[1].error is None


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert 'pip install ".[onnx]"' in sweep(backend="onnx")[1].error


def test_a_provider_that_falls_back_is_a_failure_on_a_stand_in(monkeypatch):
    runtime, asked = pytest.importorskip("onnxruntime"), []
    monkeypatch.setattr(runtime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(
        runtime,
        "InferenceSession",
        lambda *_, providers, **__: (
            asked.extend(providers)
            or SimpleNamespace(disable_fallback=bool, get_providers=lambda: ["CPUExecutionProvider"])
        ),
    )
    with pytest.raises(ProfilerError, match="CUDAExecutionProvider did not start"):
        onnx_engine.OnnxEngine(
            SimpleNamespace(path=Path), "fp32", "CUDAExecutionProvider", 1, torch.device("cuda"), BenchOptions()
        )
    assert asked == [("CUDAExecutionProvider", {"device_id": 0, "use_tf32": 0})]


def test_rocm_gets_migraphx_on_a_stand_in(monkeypatch):
    options = load_options(None, {"model": saved("embedding"), "backend": "onnx", "device": "cuda"})
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr("profiler.bench.models.sweep.require_device", torch.device)
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    assert [row.provider for row in Sweep(options).rows(lambda _: None)] == ["", "MIGraphXExecutionProvider"]


def test_bad_options():
    assert "No such option" in cli("bench", "--model", "x", "--speed", 9, status=2).stderr
    for flags, message in (
        ({}, "No model"),
        ({"model": "x", "seq_len": [8, 16]}, "least, usual, most"),
        ({"model": "x", "task": "sing"}, "use one of"),
    ):
        with pytest.raises(ConfigError, match=message):
            load_options(None, flags)
    for flags, message in (
        ({"device": "cuda:99"}, "not available"),
        ({"seq_len": 9999}, "beyond"),
        ({"model": "./absent"}, "Cannot load"),
    ):
        with pytest.raises(ProfilerError, match=message):
            sweep(**flags)


@pytest.mark.parametrize("kind", ["embedding", "classification", "token-classification", "question-answering", "gpt"])
def test_int8_passes_and_damaged_weights_fail(kind, monkeypatch):
    (row,) = sweep(kind, precision="int8")
    assert (row.error, row.cosine_similarity > 0.99) == (None, True)
    quantise = ModelUnderTest.converted

    def damaged(subject, *arguments):
        subject = copy.deepcopy(subject)
        for weight in subject.module.parameters():
            if weight.dim() == 2:
                weight[: len(weight) // 2] *= -1
        return quantise(subject, *arguments)

    monkeypatch.setattr(ModelUnderTest, "converted", damaged)
    assert "Wrong output" in sweep(kind, precision="int8")[0].error
    assert sweep(kind, precision="int8", atol=100)[0].error is None
    assert "beyond 1e-06" in sweep(kind, precision="int8", atol=1e-6)[0].error


@pytest.mark.parametrize("kind", ["gpt", "t5"])
def test_generation_uses_a_cache_and_times_each_token(kind):
    (row,) = sweep(kind, new_tokens=5, batch_size=2, trace=True)
    assert row.error is None
    made = row.generation
    assert made.tokens_per_second == pytest.approx(10e3 / (made.time_to_first_token_ms + 4 * made.time_per_token_ms))
    rank = analyse(row.trace).captures[0].ranks[0]
    assert (rank.generation.prefills, rank.generation.decodes, rank.generation.tokens) == (3, 12, 30)
    assert any(shape.name == "aten::embedding" and "[2, 1]" in shape.shapes for shape in rank.shapes)


def test_the_output_says_whether_it_generates():
    common = ["bench", "--model", saved("gpt"), "--warmup", 0, "--nb-measures", 2]
    assert "one forward pass" in cli(*common).stdout
    assert "First token" in cli(*common, "--new-tokens", 3).stdout
    with pytest.raises(ConfigError, match="has no cache"):
        load_options(None, {"model": "x", "new_tokens": 3, "backend": "onnx"})
