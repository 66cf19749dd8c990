"""For each fix, the change to type."""

from profiler.analysis.problems import (
    Communication,
    Cost,
    CrowdedCores,
    Gain,
    Imbalance,
    LastingSlowdown,
    LostWork,
    Problem,
    RanOut,
    RunGrowth,
    SlowStart,
    SmallBatch,
    Stalls,
    Straggler,
)
from profiler.records.memory import MemoryHistory
from profiler.report.wording import gpus
from profiler.report.wording.computation import larger_batch
from profiler.report.wording.terms import Job, between, roughly
from profiler.report.wording.whole_job import checkpoint_interval

FIXES = {
    "foreach_optimizer": "Pass foreach=True to the optimizer.",
    "compile_optimizer": "Set step = torch.compile(optimizer.step) once, and call it in place of optimizer.step().",
    "batch_operators": "Replace the loop with one operator over the whole tensor.",
    "foreach_operators": "Replace the loop with one call over all tensors, such as torch._foreach_lerp_(averages, "
    "weights, 0.01), or stack them first.",
    "compile": "model = torch.compile(model).",
    "compile_more": "Part of the step is compiled already. Move these operators into the compiled function, with the "
    "default backend.",
    "remove_graph_breaks": "Move each line that breaks the graph out of the compiled function, or replace a branch "
    "on a tensor with torch.where or torch.cond. fullgraph=True then keeps it so.",
    "cuda_graphs": 'model = torch.compile(model, mode="reduce-overhead"), which replays it as a CUDA graph.',
    "fused_attention": "Use torch.nn.functional.scaled_dot_product_attention(query, key, value). In transformers "
    'that is attn_implementation="sdpa", and in nn.MultiheadAttention need_weights=False.',
    "mixed_precision": 'Run the forward pass under torch.autocast("cuda", dtype=torch.bfloat16), or torch.float16 with '
    "a GradScaler on a GPU older than the A100.",
    "tf32": 'Call torch.set_float32_matmul_precision("high"), and leave torch.backends.cudnn.allow_tf32 on.',
    "channels_last": "model.to(memory_format=torch.channels_last), and the same for each batch of images.",
    "avoid_gather": "Do not copy a row or a matrix for each token or sample. Sort them by their index and compute each "
    "group at once, as torch._grouped_mm does, or gather once and reuse the result.",
    "pad_to_longest": 'Pad each batch only to its longest text: tokenizer(..., padding="longest"), or '
    "DataCollatorWithPadding.",
    "pack_sequences": "Pack several texts into each row, as DataCollatorWithFlattening does, or batch texts of similar "
    "length together.",
    "remove_checkpointing": "Turn activation checkpointing off: call the layers without checkpoint(), or call "
    "model.gradient_checkpointing_disable().",
    "checkpoint_less": "Checkpoint only as many layers as memory requires.",
    "checkpoint_once": "Remove the checkpoint() that lies inside another, so that each layer is recomputed once.",
    "pad_sizes": "Pad its sizes, be they a width, a vocabulary or a sequence length, to multiples of 64.",
    "persistent_workers": "DataLoader(..., persistent_workers=True). If it is set, do less before an epoch's first "
    "batch. With long epochs this matters little: capture steps in the middle of one.",
    "faster_samples": "Prepare those samples once, ahead of training, or leave them out. More workers would not help.",
    "larger_tensors": "Have collate_fn return a few large tensors, and not many small objects.",
    "prefetch": "Load the next batch while this one trains: wrap the source in an IterableDataset, and iterate over "
    "DataLoader(dataset, batch_size=None, num_workers=1).",
    "prepare_once": "Make these tensors once, before the loop, and index into them in each step.",
    "run_less_often": "If training does not need its result, run it under `if step % 100 == 0:`. If it makes the "
    "next batch, move it into a Dataset with DataLoader workers.",
    "speed_up_python": "Replace that Python with tensor operators, or compute its result once and keep it.",
    "move_thread_to_process": "Run that thread's work in another process, as multiprocessing.Process does.",
    "freeze_gc": "Call gc.freeze() once, after set-up, and remove any gc.collect() from the loop.",
    "dynamic_shapes": "Pass dynamic=True to torch.compile, or mark the dimension that changes with "
    "torch._dynamo.mark_dynamic(tensor, dim).",
    "pass_as_tensor": "Pass the number that changes as a tensor, or use it outside the compiled function.",
    "keep_guard_true": "Keep what that guard checks the same in every call, or move it out of the compiled function.",
    "warm_up": "This is paid once. Run a few steps first, and capture later ones.",
    "keep_cached_memory": "Remove torch.cuda.empty_cache() from the loop, and unset PYTORCH_NO_CUDA_MEMORY_CACHING. If "
    "neither is there, memory is nearly full: set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    "sync_less_often": "Keep the value as a tensor, and read it with .item() or .cpu() only every 100 steps. Remove "
    "any synchronize().",
    "move_to_device": "Move these operators' inputs to the {device} first, with .to(device).",
    "remove_copies": "Keep tensors in one dtype and layout, and remove that clone(), contiguous(), cat() or to().",
    "pin_memory": "DataLoader(..., pin_memory=True), and batch.to(device, non_blocking=True).",
    "overlap_copies": "Copy the next batch under torch.cuda.stream(side_stream) while this one computes.",
    "copy_less_to_host": "Reduce the result on the {device}, and copy only that, with non_blocking=True.",
    "bucket_collectives": "Join the tensors into a few large buckets with torch.cat, and reduce each bucket once.",
    "accumulate_gradients": "Accumulate gradients over 4 batches, with the first 3 under `with model.no_sync():`.",
    "overlap_communication": "Start it earlier, with async_op=True, and wait for it only where its result is needed.",
    "remove_barriers": "Remove dist.barrier() from the step.",
    "check_link": "Test these ranks' network with nccl-tests, and replace the faulty cable, card or host.",
    "more_microbatches": "Split each batch into twice as many microbatches.",
    "remove_extra_work": "Take that extra work out of the step, or do it far less often.",
    "check_host": "Its work looks like the others', so check its host for throttling, a faulty {device}, or other "
    "processes on its cores.",
    "capture_more_steps": "The delay arises where the trace does not show it. Capture several steps in a row, with the "
    "data loading inside them.",
    "balance_batches": "Give all ranks equal work in each step: pack or bucket the samples by length.",
    "move_layers": "Move layers from this stage to the lighter ones, until all stages take equally long.",
    "save_in_background": "Save with torch.distributed.checkpoint.async_save(state, checkpoint_id=path).",
    "validate_less_often": "Validate a fifth as often, or on a fifth of the data.",
    "prepare_before_the_job": "Do that work once, ahead of the job, and load its result.",
    "resume_loader_state": "Save the DataLoader's position with the checkpoint, as torchdata's StatefulDataLoader "
    "does. In transformers, ignore_data_skip=True goes on without the exact position.",
    "load_faster": "Copy the checkpoint to a local disk first, and load it with mmap=True, or each rank its own shard.",
    "start_together": "Ranks wait there for the last one to start. Look at that rank's host and its own start-up.",
    "cache_compilation": "Point TORCHINDUCTOR_CACHE_DIR at a disk that stays, so that later starts reuse the kernels.",
    "release_tensors": "Look for tensors that outlive their step, such as a list of losses, and keep loss.item() or "
    "tensor.detach() in their place.",
    "release_objects": "Look for a list, a dict or a cache that every step adds to. memray names its line.",
    "copy_kept_batches": "A batch from a DataLoader's worker lives in shared memory for as long as any part of it is "
    "kept. Keep less, or a clone() of the part that you need.",
    "bound_dataset_memory": "Look in the Dataset for a cache without a limit. If it holds long lists of Python "
    "objects, each worker copies what it reads: keep them in a NumPy array or a tensor.",
    "bound_child_memory": "Look at what that process keeps, or start it anew now and then, as maxtasksperchild does.",
    "unlink_shared_memory": "Call unlink() on each SharedMemory, and delete the job's files in /dev/shm, after use.",
    "enlarge_dev_shm": "Give the container a larger /dev/shm, as docker run --shm-size does, or lower num_workers and "
    "prefetch_factor.",
    "hold_less": "Lower the batch, and capture with level: level2 to learn what fits and what each remedy saves.",
    "hold_less_on_host": "Shrink the largest holder, with a smaller batch or fewer workers, or ask for more memory.",
    "find_killer": "Look in that host's system log for who sent the signal. Some schedulers enforce memory themselves.",
}
_SHARDED = "Prefetch the next layer's parameters, as FSDP's set_modules_to_forward_prefetch() does."
_FOR_COLLECTIVE = {
    "all_gather": _SHARDED,
    "reduce_scatter": _SHARDED,
    **dict.fromkeys(("send", "recv", "exchange"), "Use a pipeline schedule that overlaps sending with computing."),
}


def advice(problem: Problem, job: Job) -> str:
    special = None
    if isinstance(problem, Cost):
        special = _for_cost(problem, job)
    elif isinstance(problem, LostWork):
        special = checkpoint_interval(problem)
    elif isinstance(problem, Stalls) and problem.restarts_workers:
        special = "DataLoader(..., persistent_workers=True)."
    elif isinstance(problem, RunGrowth) and problem.growth.holder == "process":
        special = f"{FIXES['release_tensors']} If there is none, it is Python's objects, or malloc's fragments."
    elif isinstance(problem, RanOut) and problem.shortage == "host" and _had_room(problem.memory):
        special = (
            "It held less than half of its limit, so it asked for very much at once. Check the sizes at that line."
        )
    elif isinstance(problem, SlowStart) and (problem.parts[0].where or "").startswith("before "):
        special = "Start the script with `profiler run`, which names the lines that take that time."
    elif isinstance(problem, SmallBatch):
        special = f"Decode {problem.decoding.larger_batch} sequences at once."
    elif isinstance(problem, Communication):
        special = _for_communication(problem)
    elif isinstance(problem, CrowdedCores) and problem.worst.trace and (crowding := problem.worst.trace.crowding):
        special = (
            f"torch.set_num_threads({max(crowding.cores // crowding.ranks_on_host, 1)}), and shrink other thread pools."
        )
    elif isinstance(problem, Imbalance) and problem.has_uneven_stages:
        special = "Give all ranks equal work: pack the samples by length, and move layers to the lighter stages."
    elif isinstance(problem, LastingSlowdown):
        capture = "Its capture" if problem.capture else "A capture (profiler trigger)"
        special = f"Undo what changed at that step. {capture} shows the slower steps."
    elif isinstance(problem, Straggler) and problem.is_slow_device:
        special = gpus.advice(problem)
    elif problem.fix == "check_host" and not job.has_traces:
        special = (
            "The monitor sees it run the same code as the others. Check its host for throttling or other processes. "
            "A capture (profiler trigger) shows whether its batches are larger."
        )
    return special or FIXES[problem.fix or ""].replace("{device}", job.device)


def _had_room(memory: MemoryHistory) -> bool:
    return bool(memory.fullest_of_late and memory.host_limit and 2 * memory.fullest_of_late.host < memory.host_limit)


def saving(problem: Problem, job: Job) -> str:
    gain = problem.gain
    if isinstance(problem, SmallBatch):
        return larger_batch(problem)
    if not gain.high_us:
        return ""
    if gain.with_others_us > 2 * gain.likely_us:
        return f"Alone it saves little, and with the other fixes about {job.each_step(roughly(gain.with_others_us))}."
    if gain.is_additional and gain.likely_us < gain.high_us / 10:
        return "The fixes above save most of the same time."
    likely = f"{roughly(gain.likely_us)} more" if gain.is_additional else job.each_step(roughly(gain.likely_us))
    subject = "Removing the delay would save" if problem.fix == "capture_more_steps" else "Saves"
    return f"{subject} about {likely} ({between(gain.low_us, gain.high_us)})."


def alternative(fix: str, gain: Gain, job: Job) -> str:
    saves = f"which saves about {job.each_step(roughly(gain.likely_us))} ({between(gain.low_us, gain.high_us)})"
    return f"Another fix, {saves}: {FIXES[fix]}"


def _for_cost(cost: Cost, job: Job) -> str | None:
    trace = cost.worst.trace
    if cost.fix == "fused_optimizer" and trace and trace.optimizer:
        return f"torch.optim.{trace.optimizer.name}(..., fused=True)."
    if cost.fix == "loader_workers" and cost.workers:
        return f"DataLoader(..., num_workers={cost.workers}, persistent_workers=True)."
    if cost.fix == "loader_workers":
        return "Raise the DataLoader's num_workers until this wait is gone, with persistent_workers=True."
    if cost.lacks_cores:
        return "Do that work once, ahead of training, and load its result. More workers would find no free core."
    if cost.fix == "compile" and not cost.worst.on_device:
        # Without the option, compiled code is called from Python, which can cost more than it saves.
        return 'model = torch.compile(model, options={"cpp_wrapper": True}).'
    if cost.fix == "cuda_graphs" and job.device != "GPU":
        return "Record the step once as a graph of the accelerator, as torch.npu.graph() does, and replay that."
    if cost.fix == "cuda_graphs" and trace and any(kernel.in_graph for kernel in trace.kernels):
        return "Part of the step is in a CUDA graph. Capture the rest in it too."
    if cost.fix == "cuda_graphs" and trace and trace.is_compiled:
        return 'Add mode="reduce-overhead" where the model is compiled, which replays it as a CUDA graph.'
    if cost.fix == "dynamic_shapes" and trace and not trace.compiled:
        return f"If it is shapes that change: {FIXES[cost.fix]} A capture with this profiler names what does."
    if cost.worst.symptom(cost.column).kind == "math_attention":
        needs = "16-bit inputs with a head size that is a multiple of 8" if cost.worst.on_device else "equal head sizes"
        return f"Give it what its fused kernels need: four dimensions, {needs}, and a mask that needs no gradient."
    return None


def _for_communication(problem: Communication) -> str:
    text = _FOR_COLLECTIVE.get(problem.kind) or FIXES[problem.fix or ""]
    if problem.may_be_waiting:
        return f"Capture all ranks, to tell transfer from waiting. If it is transfer: {text}"
    return text
