"""Tell the user's own installed packages from libraries. Both lie in site-packages.

There are two kinds of evidence. How a package was installed can be read from the disk. That it is the program, or that
it starts the profiler, is known only to the job, which claims the package. The job's samples say which of their files
are the user's, and whoever reads them claims those too. So the watcher, and analysis on another host, agree with it.
"""

import contextlib
import functools
import os
import re
from collections.abc import Iterator

WELL_KNOWN = frozenset(
    {
        # Frameworks and their extensions, which vendors and users often build from source.
        *("torch", "torchvision", "torchaudio", "torchao", "torchcodec", "torchdata", "torchmetrics", "torchrec"),
        *("torchrl", "torchtext", "tensordict", "functorch", "torchgen", "torch_npu", "torch_xla", "torch_tensorrt"),
        *("torch_geometric", "torch_scatter", "torch_sparse", "torch_cluster", "dgl", "triton", "apex", "nvidia"),
        *("flash_attn", "flashinfer", "xformers", "transformer_engine", "bitsandbytes", "tensorrt", "cupy", "cudf"),
        *("onnx", "onnxruntime", "jax", "tensorflow", "keras", "intel_extension_for_pytorch", "habana_frameworks"),
        # Libraries that run the loop, or that provide its models and data.
        *("transformers", "accelerate", "datasets", "diffusers", "peft", "trl", "tokenizers", "safetensors", "timm"),
        *("huggingface_hub", "sentence_transformers", "lightning", "pytorch_lightning", "lightning_fabric", "ignite"),
        *("deepspeed", "megatron", "fairscale", "horovod", "composer", "fastai", "skorch", "stable_baselines3"),
        *("gym", "gymnasium", "vllm", "sglang", "detectron2", "mmcv", "mmengine", "einops", "webdataset"),
        *("numpy", "scipy", "pandas", "pyarrow", "sklearn", "numba", "sympy", "PIL", "cv2", "matplotlib", "tqdm"),
        # Programs that run the user's code, or run beside it.
        *("profiler", "torchrun", "pytest", "_pytest", "coverage", "debugpy", "IPython", "ipython", "ipykernel"),
        *("ipykernel_launcher", "jupyter", "papermill", "marimo", "hydra", "submitit", "mpi4py", "ray", "dask"),
        *("distributed", "joblib", "loky", "celery", "optuna", "wandb", "mlflow", "tensorboard", "uvicorn", "gunicorn"),
        *("hypercorn", "fastapi", "starlette", "flask", "django", "streamlit", "gradio", "bentoml", "litserve"),
        *("sitecustomize", "usercustomize"),
    }
)
"""These are never the user's, however they were installed or started."""

_INSTALLED_FILE = re.compile(r"(?P<folder>.*/(?:site|dist)-packages)/(?P<name>[^/.]+)")
_IMPORT_IN_SCRIPT = re.compile(rb"^\s*from (\w+)[\w.]* import [\w.]+$.*^\s*sys\.exit\(", re.MULTILINE | re.DOTALL)
_TOP_LEVEL_NAME = re.compile(rb"^\w+", re.MULTILINE)
_LOCAL_OR_VERSIONED = re.compile(rb'"url":\s*"file:|"vcs_info"')
# With more distributions than this from files or repositories, that is how the whole environment was built.
_MAX_DIRECT_INSTALLS = 8
# A console script is a few lines long, and the largest lists of installed files have about 2 MB.
_MAX_SCRIPT_BYTES = 1024
_MAX_METADATA_BYTES = 4_000_000
_CACHED_FOLDERS = 64
_CACHED_PACKAGES = 2048


def installed_package(path: str) -> tuple[str, str] | None:
    """Return the site-packages folder and the top-level package of an installed file, or None for any other file."""
    match = _INSTALLED_FILE.match(path)
    return (match["folder"], match["name"]) if match else None


def package_of_console_script(path: str) -> str | None:
    """Return the package that a script runs, if it is one that an installer has generated."""
    if os.path.basename(os.path.dirname(path)) != "bin" or path.endswith(".py"):
        return None
    text = _read(path, _MAX_SCRIPT_BYTES)
    match = _IMPORT_IN_SCRIPT.search(text)
    # Installers' scripts all tidy up their own name.
    return match[1].decode() if match and b"sys.argv[0]" in text else None


@functools.lru_cache(maxsize=_CACHED_PACKAGES)
def was_installed_by_user(folder: str, name: str) -> bool:
    """Return whether a package came from a local folder, a wheel file or a repository, or was copied there by hand."""
    # Tools leave private modules there, such as the finders of editable installs.
    if name in WELL_KNOWN or name.startswith("_"):
        return False
    path = os.path.join(folder, name)
    if not (os.path.isdir(path) or os.path.isfile(f"{path}.py")):
        return False
    installs = _read_installs(folder)
    if name in installs.from_index:
        return False
    if name in installs.direct:
        return installs.direct_count <= _MAX_DIRECT_INSTALLS
    return installs.is_complete


class _Installs:
    """The top-level names that the distributions in one site-packages folder own."""

    def __init__(self) -> None:
        self.from_index: set[str] = set()
        self.direct: set[str] = set()
        self.direct_count = 0
        self.is_complete = False
        """Whether every package that an installer has put there is listed."""


@functools.lru_cache(maxsize=_CACHED_FOLDERS)
def _read_installs(folder: str) -> _Installs:
    installs = _Installs()
    distributions = list(_distributions(folder))
    # Conda and the system's package manager install packages that have no such metadata.
    is_managed = folder.startswith("/usr/lib") or os.path.isdir(os.path.join(folder, "../../../conda-meta"))
    installs.is_complete = bool(distributions) and not is_managed
    for distribution in distributions:
        listing = _read(f"{distribution}/top_level.txt").strip() or _read(f"{distribution}/RECORD")
        names = {name.decode() for name in set(_TOP_LEVEL_NAME.findall(listing))}
        if not names:
            installs.is_complete = False
        if _is_direct_install(distribution):
            installs.direct |= names
            installs.direct_count += names.isdisjoint(WELL_KNOWN)
        else:
            installs.from_index |= names
    return installs


def _distributions(folder: str) -> Iterator[str]:
    with contextlib.suppress(OSError, ValueError):
        for entry in os.listdir(folder):
            if entry.endswith((".dist-info", ".egg-info")):
                yield os.path.join(folder, entry)


def _is_direct_install(distribution: str) -> bool:
    """Conda's packages name the folder in which they were built, as if they had been installed from there."""
    if not _LOCAL_OR_VERSIONED.search(_read(f"{distribution}/direct_url.json")):
        return False
    return not _read(f"{distribution}/INSTALLER").startswith((b"conda", b"debian", b"rpm"))


def _read(path: str, max_bytes: int = _MAX_METADATA_BYTES) -> bytes:
    """Return the start of a plain file, or no bytes if there is none."""
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(min(max_bytes, os.path.getsize(path)))
    return b""
