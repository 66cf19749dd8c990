"""`profiler bench`: time a model on several backends, precisions and shapes."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from profiler.cli.shared import Json, print_json, print_stderr
from profiler.common.errors import import_extra
from profiler.storage.file_systems import require_writable

if TYPE_CHECKING:
    from profiler.bench.models.results import Row
    from profiler.bench.models.sweep import Sweep

_FLAGS_WITH_SEVERAL_VALUES = {
    "--backend",
    "--provider",
    "--precision",
    "--batch-size",
    "--batch",
    "-b",
    "--seq-len",
    "-s",
    "--batch-sizes",
    "--sequence-lengths",
    "--nb-threads",
    "--threads",
}
# Every other parameter of `command` is a key of the benchmark's options.
_PARAMETERS_OF_THE_COMMAND_ONLY = ("file", "config", "as_json")

Text = str | None
Words = list[str] | None
Numbers = list[int] | None


def command(
    context: typer.Context,
    file: Annotated[Path | None, typer.Argument(metavar="[YAML]", help="Options as keys. Flags win over them.")] = None,
    config: Annotated[Path | None, Option("--config", "-c", help="Another way to give the YAML file.")] = None,
    model: Annotated[Text, Option("--model", "-m", help="A name on the Hugging Face Hub, or a folder.")] = None,
    tokenizer: Annotated[Text, Option("--tokenizer", "-t", help="By default, the model's.")] = None,
    task: Annotated[
        Text,
        Option(
            help=(
                "classification, embedding, text-generation, token-classification or question-answering. By default, "
                "the model's own."
            )
        ),
    ] = None,
    generative_model: Annotated[Text, Option(help="gpt or t5. By default, what the model is.")] = None,
    new_tokens: Annotated[
        int | None,
        Option(
            "--new-tokens",
            "--max-new-tokens",
            help="Generate this many tokens with a cache. Without it, text-generation times one forward pass.",
        ),
    ] = None,
    backend: Annotated[Words, Option(help="Any of compile, onnx and tensorrt. pytorch always runs.")] = None,
    provider: Annotated[
        Words, Option(help="For onnx: cpu, cuda, rocm, migraphx, tensorrt, or a provider's full name.")
    ] = None,
    precision: Annotated[Words, Option(help="Any of fp32 (the default), fp16, bf16 and int8.")] = None,
    quantization: Annotated[bool, Option("--quantization", help="Add dynamic int8.")] = False,
    batch_size: Annotated[
        Numbers,
        Option(
            "--batch-size",
            "--batch",
            "-b",
            help="One size (1), or least, usual and most: all are checked, the usual is timed.",
        ),
    ] = None,
    seq_len: Annotated[Numbers, Option("--seq-len", "-s", help="One length (16), or least, usual and most.")] = None,
    batch_sizes: Annotated[Numbers, Option(help="Time each of these batch sizes.")] = None,
    sequence_lengths: Annotated[Numbers, Option(help="Time each of these lengths.")] = None,
    nb_threads: Annotated[
        Numbers, Option("--nb-threads", "--threads", help="Time each of these thread counts. By default, torch's.")
    ] = None,
    device: Annotated[Text, Option("--device", "-d", help="cpu (the default), cuda or cuda:N.")] = None,
    warmup: Annotated[int | None, Option(help="Calls before timing (10).")] = None,
    nb_measures: Annotated[int | None, Option(help="Timed calls (100).")] = None,
    atol: Annotated[
        float | None,
        Option(help="How far an output may be from PyTorch's fp32. If given, it is the only check."),
    ] = None,
    seed: Annotated[int | None, Option(help="For inputs and new weights (0).")] = None,
    optimization_level: Annotated[
        Text, Option(help="Of ONNX Runtime's graph: disable, basic, extended or all (the default).")
    ] = None,
    io_binding: Annotated[
        bool, Option("--io-binding", help="Keep ONNX Runtime's inputs and outputs on the device.")
    ] = False,
    layers: Annotated[int | None, Option(help="Override the number of layers.")] = None,
    trace: Annotated[bool, Option("--trace", help="Also capture a trace of each row.")] = False,
    output: Annotated[
        Text, Option("--output", "-o", help="The folder for results and ONNX files (bench-results).")
    ] = None,
    as_json: Json = False,
) -> None:
    """Benchmark a model on PyTorch, torch.compile and ONNX Runtime. Give several values with spaces between."""
    from profiler.bench.models import results
    from profiler.bench.models.options import load_options
    from profiler.bench.models.sweep import Sweep

    options = load_options(config or file, _given_flags(context))
    import_extra("matplotlib", "bench")
    folder = Path(options.output)
    sweep = Sweep(options)
    require_writable(folder, "--output")
    rows = _run_sweep(sweep, folder)
    results.write_chart(rows, folder)
    if as_json:
        print_json(results.Results(rows=rows))
        if rows[0].task == "text-generation":
            print_stderr(results.what_is_timed(rows[0]))
    else:
        results.render(rows)
    print_stderr(f"Results are in {folder}")
    raise typer.Exit(1 if any(row.error for row in rows) else 0)


def repeat_flags(arguments: list[str]) -> list[str]:
    """Turn `--seq-len 1 8` into `--seq-len 1 --seq-len 8`, which is how typer takes several values."""
    expanded: list[str] = []
    flag = None
    for argument in arguments:
        if argument.startswith("-"):
            flag = argument if argument in _FLAGS_WITH_SEVERAL_VALUES else None
        elif flag and expanded[-1] != flag:
            expanded.append(flag)
        expanded.append(argument)
    return expanded


def _given_flags(context: typer.Context) -> dict[str, Any]:
    """Return the options that the command line gives. The others must not override the YAML file."""
    flags = {}
    for key, value in context.params.items():
        is_left_out = value is False or value in (None, (), [])
        if key not in _PARAMETERS_OF_THE_COMMAND_ONLY and not is_left_out:
            flags[key] = value
    return flags


def _run_sweep(sweep: "Sweep", folder: Path) -> list["Row"]:
    """Measure every row, add it to the results that `folder` already holds, and return the new rows."""
    from profiler.bench.models import results

    earlier_rows = results.read_rows(folder)
    rows: list[Row] = []

    def announce(row: "Row") -> None:
        progress = f"[{len(rows) + 1}/{len(sweep)}]"
        print_stderr(f"{progress} {row.label}, batch {row.batch_size}, length {row.sequence_length}")

    for row in sweep.rows(announce):
        rows.append(row)
        # The files are written after each row, so that nothing finished is lost if an engine takes the process down.
        results.write_rows(folder, earlier_rows + rows)
        results.write_csv_files(earlier_rows + rows, folder)
    return rows
