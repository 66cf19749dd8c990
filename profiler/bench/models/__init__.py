"""`profiler bench`: one model on several engines, precisions and sizes."""
