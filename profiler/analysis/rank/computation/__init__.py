"""Inside the computation: how near each kernel is to its limit, and what better or fewer kernels would save."""
