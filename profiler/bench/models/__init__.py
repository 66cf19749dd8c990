"""`profiler bench`: one model on several engines, precisions and input sizes.

`sweep` runs every case that the `options` ask for. It loads the `model_under_test`, and runs it on one of the
`torch_engines` or on the `onnx_engine`. Each case becomes one row of the `results`.
"""
