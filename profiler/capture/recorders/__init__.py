"""What records a window: torch.profiler, torch_npu, Nsight Systems and the allocator's history."""
