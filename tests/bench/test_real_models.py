"""Pretrained models, downloaded from the Hugging Face Hub."""

import json
import time

import pytest
from support import ROOT, cli, names, python, steps_in, torchrun, traces

from profiler import analyse, profile_model_time

pytestmark = pytest.mark.real_models


def test_model_time_in_a_fill_mask_pipeline():
    import transformers

    pipeline = transformers.pipeline("fill-mask", model="google-bert/bert-base-cased")
    timer, end_to_end = profile_model_time(pipeline.model), []
    for _ in range(10):
        began = time.perf_counter()
        assert pipeline("Paris is the [MASK] of France.")[0]["token_str"] == "capital"
        end_to_end.append((time.perf_counter() - began) * 1e3)
    assert [0 < inner <= outer for inner, outer in zip(timer.model_times(), end_to_end, strict=True)] == [True] * 10


@pytest.mark.parametrize(
    "flags",
    [
        "--model sentence-transformers/all-MiniLM-L6-v2 --task embedding --quantization",
        "--model distilbert/distilbert-base-uncased-finetuned-sst-2-english --task classification",
        "--model distilbert/distilbert-base-cased-distilled-squad --task question-answering",
        "--model dslim/bert-base-NER --task token-classification",
        "--model distilbert/distilgpt2 --task text-generation --generative-model gpt",
        "--model google-t5/t5-small --task text-generation --generative-model t5",
    ],
    ids=lambda flags: flags.split()[1],
)
def test_every_task(flags):
    result = cli(
        "bench",
        *flags.split(),
        "--backend",
        "onnx",
        "--batch",
        1,
        1,
        2,
        "--seq-len",
        8,
        32,
        64,
        "--nb-measures",
        20,
        "--json",
    )
    rows = json.loads(result.stdout)["rows"]
    assert {row["engine"] for row in rows} == {"torch", "onnxruntime"}
    assert all(row["cosine_similarity"] >= 0.9 and row["measurement"]["runs"] == 20 for row in rows)


def test_the_training_example():
    python(*torchrun(2), ROOT / "examples/train_gpt2.py", ROOT / "configs/static.yaml")
    assert [steps_in(trace) for trace in traces("profiling")] == [[10, 11, 12]] * 2


def test_the_inference_example():
    python(ROOT / "examples/infer_gpt2.py", ROOT / "configs/static.yaml")
    assert names(traces("profiling")[0]).count("generate") == 3
    assert analyse("profiling").captures[0].ranks[0].generation.tokens == 24


@pytest.mark.parametrize("model", ["distilbert/distilgpt2", "google-t5/t5-small"])
def test_generation(model):
    (row,) = json.loads(cli("bench", "-m", model, "--new-tokens", 8, "-s", 256, "--nb-measures", 3, "--json").stdout)[
        "rows"
    ]
    assert row["generation"]["time_to_first_token_ms"] > row["generation"]["time_per_token_ms"] > 0
