# For `profiler bench configs/bench.yaml`: PyTorch beside ONNX Runtime, in fp32 and int8.
model: sentence-transformers/all-MiniLM-L6-v2
task: embedding
backend: [onnx]
precision: [fp32, int8]
batch_sizes: [1, 8]
sequence_lengths: [16, 128]
nb_measures: 30
