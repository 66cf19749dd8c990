"""Tell from a stack whether a thread is at its own work, waits for other ranks, or is idle until a request comes."""

import linecache
import re

from profiler.user_code import OUR_FOLDER, Stack, is_user_code, waits_for_requests

_waits_for_peers = re.compile(r".*/torch/(distributed/(?!checkpoint)|autograd/graph\.py|nn/parallel/distributed)").match
_waits_for_the_device = re.compile(r"\.(item|cpu|tolist|numpy|synchronize)\(").search
_compiles = re.compile(
    r".*/torch/(_dynamo/(convert_frame|symbolic_convert|output_graph)|_inductor/compile_fx)\.py"
).match
_saves = re.compile(r".*/(torch/serialization\.py|torch/distributed/checkpoint/|safetensors/torch\.py)").match


def activity_of(stack: Stack, has_peers: bool, on_device: bool, has_trained: bool) -> str:
    """`own`, `compile`, `checkpoint`, `peers` or `idle`. It goes by what the user's innermost line has called."""
    called: list[tuple[str, str]] = []
    for file, number, function in reversed(stack):
        if is_user_code(file):
            if not called and has_peers and on_device and _waits_for_the_device(linecache.getline(file, number)):
                return "peers"
            break
        if not file.startswith(OUR_FOLDER):
            called.append((file, function))
    if any(_compiles(file) for file, _ in called):
        return "compile"
    if any(_saves(file) and "load" not in function for file, function in called):
        return "checkpoint"
    if has_peers and called:
        waiting = next((file for file, _ in called if not file.endswith(("/torch/_ops.py", "/eval_frame.py"))), "")
        if _waits_for_peers(waiting) or (on_device and called[0][1] == "synchronize"):
            return "peers"
    if has_trained or any("/torch/" in file for file, _ in called):
        return "own"
    return "idle" if any(waits_for_requests(file) for file, _ in called[:2]) else "own"
