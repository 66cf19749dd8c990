"""ONNX Runtime as an engine for `profiler bench`, and the export of the model that it runs.

The export has a dynamic batch size and sequence length. The engine runs on the provider that was asked for, or fails.
"""

import contextlib
import logging
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from profiler.bench.models.model_under_test import Inputs, ModelUnderTest
from profiler.bench.models.options import BenchOptions, OptimizationLevel, Precision
from profiler.common.errors import ProfilerError, import_extra

PROVIDERS = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "rocm": "ROCMExecutionProvider",
    "migraphx": "MIGraphXExecutionProvider",
    "tensorrt": "TensorrtExecutionProvider",
}
"""ONNX Runtime's names for the providers, by the short names that --provider takes."""
_GPU_PROVIDERS = [name for short_name, name in PROVIDERS.items() if short_name != "cpu"]
_OPTIMIZATION_LEVELS: dict[OptimizationLevel, str] = {
    "disable": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_TRACED_CALLS = 4
# The export traces an input of this shape. Sizes of 1, or equal sizes, would be frozen into the graph.
_EXAMPLE_BATCH_SIZE = 3
_EXAMPLE_LENGTH = 7


class OnnxFiles:
    """The model's ONNX files. Each precision is exported once, when it is first needed."""

    def __init__(self, model: ModelUnderTest, folder: Path) -> None:
        self._model = model
        self._folder = folder
        self._paths: dict[Precision, Path] = {}

    def path(self, precision: Precision) -> Path:
        """Return the path of the model in this precision, after exporting it if need be."""
        if precision == "bf16":
            raise ProfilerError(
                "ONNX Runtime is not benchmarked in bf16, which its Python interface cannot return. Use fp16"
            )
        if precision not in self._paths:
            path = self._folder / f"model-{precision}.onnx"
            self._folder.mkdir(parents=True, exist_ok=True)
            with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
                warnings.simplefilter("ignore")
                if precision == "int8":
                    self._quantise(path)
                else:
                    self._export(precision, path)
            self._paths[precision] = path
        return self._paths[precision]

    def _export(self, precision: Precision, path: Path) -> None:
        import_extra("onnx", "onnx")
        import_extra("onnxscript", "onnx")
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        example = self._model.inputs(_EXAMPLE_BATCH_SIZE, _EXAMPLE_LENGTH, seed=0, padded=True)
        torch.onnx.export(
            self._model.converted(precision, torch.device("cpu")),
            tuple(example.values()),
            str(path),
            input_names=list(example),
            output_names=self._model.module.output_names,
            dynamic_shapes=[{0: "batch", 1: "sequence"}] * len(example),
            dynamo=True,
            verbose=False,
        )

    def _quantise(self, path: Path) -> None:
        """Write an int8 copy of the fp32 export."""
        quantization = import_extra("onnxruntime.quantization", "onnx")
        onnx = import_extra("onnx", "onnx")
        exported = onnx.load(str(self.path("fp32")))
        # The quantiser transposes weights, which then contradict the shapes that the exporter noted.
        del exported.graph.value_info[:]
        # Without reduce_range, processors that lack VNNI overflow.
        quantization.quantize_dynamic(
            exported, path, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True
        )


class OnnxEngine:
    """Runs one forward pass in ONNX Runtime. It is a `ForwardEngine`."""

    takes_any_shape = True

    def __init__(
        self,
        files: OnnxFiles,
        precision: Precision,
        provider: str,
        threads: int,
        device: torch.device,
        options: BenchOptions,
    ) -> None:
        """Open a session. Raises ProfilerError if the provider is missing, does not fit the device, or fails."""
        self._runtime = import_extra("onnxruntime", "onnx")
        self._provider = provider
        self._threads = threads
        self._options = options
        self._is_on_gpu = provider in _GPU_PROVIDERS
        self._device_id = (device.index or 0) if self._is_on_gpu else 0
        self._require_usable_provider(device)
        self._model_path = files.path(precision)
        self._provider_options: dict[str, int] = {}
        if self._is_on_gpu:
            self._provider_options["device_id"] = self._device_id
        if provider == PROVIDERS["cuda"]:
            # By default it rounds fp32 products to 10 bits, and torch does not.
            self._provider_options["use_tf32"] = 0
        if provider == PROVIDERS["tensorrt"]:
            self._provider_options["trt_fp16_enable"] = precision == "fp16"
        self._session = self._open_session()

    def bind(self, inputs: Inputs) -> Callable[[], Sequence[Any]]:
        """Return the call to time."""
        arrays = _as_arrays(inputs)
        if self._options.io_binding:
            return self._bind_on_device(arrays)
        session = self._session
        return lambda: session.run(None, arrays)

    def trace(self, inputs: Inputs, folder: Path) -> str:
        """Return the path of ONNX Runtime's own trace of a few calls, which `profiler analyse` reads.

        Torch's profiler cannot see inside ONNX Runtime.
        """
        folder.mkdir(parents=True, exist_ok=True)
        session = self._open_session(trace_prefix=folder / "onnxruntime")
        for _ in range(_TRACED_CALLS):
            session.run(None, _as_arrays(inputs))
        return str(Path(session.end_profiling()).absolute())

    def _require_usable_provider(self, device: torch.device) -> None:
        available = self._runtime.get_available_providers()
        if self._provider not in available:
            raise ProfilerError(
                f"{self._provider} is not in this build of ONNX Runtime, which has {', '.join(available)}. Install a "
                "build that has it"
            )
        if self._is_on_gpu != (device.type == "cuda"):
            raise ProfilerError(
                f"{self._provider} does not run on the device {device}. Use --device {self._device_type}"
            )

    @property
    def _device_type(self) -> str:
        return "cuda" if self._is_on_gpu else "cpu"

    def _bind_on_device(self, arrays: dict[str, np.ndarray]) -> Callable[[], Sequence[Any]]:
        """Return a call whose inputs are on the device already, and whose outputs stay there."""
        session = self._session
        binding = session.io_binding()
        values = {}
        for name, array in arrays.items():
            values[name] = self._runtime.OrtValue.ortvalue_from_numpy(array, self._device_type, self._device_id)
            binding.bind_ortvalue_input(name, values[name])
        for output in session.get_outputs():
            binding.bind_output(output.name, self._device_type, self._device_id)

        # The default argument keeps the inputs' memory alive for as long as the call.
        def call(_kept_alive: object = (arrays, values)) -> Sequence[Any]:
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            return binding.get_outputs()

        return call

    def _open_session(self, trace_prefix: Path | None = None) -> Any:
        session_options = self._runtime.SessionOptions()
        session_options.intra_op_num_threads = self._threads
        level_name = _OPTIMIZATION_LEVELS[self._options.optimization_level]
        session_options.graph_optimization_level = getattr(self._runtime.GraphOptimizationLevel, level_name)
        if trace_prefix:
            session_options.enable_profiling = True
            session_options.profile_file_prefix = str(trace_prefix)
        session = self._runtime.InferenceSession(
            str(self._model_path),
            session_options,
            providers=[(self._provider, self._provider_options)],
            enable_fallback=False,
        )
        session.disable_fallback()
        chosen_provider = session.get_providers()[0]
        if chosen_provider != self._provider:
            raise ProfilerError(
                f"{self._provider} did not start, and ONNX Runtime chose {chosen_provider}. Check its libraries"
            )
        return session


def _as_arrays(inputs: Inputs) -> dict[str, np.ndarray]:
    return {name: tensor.numpy() for name, tensor in inputs.items()}
