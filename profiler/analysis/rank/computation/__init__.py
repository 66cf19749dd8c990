"""Look inside the computation: how near each kernel is to its limit, and what better or fewer kernels would save.

Start reading at `account.py`. docs/computation.md says where the figures of each fix come from.
"""
