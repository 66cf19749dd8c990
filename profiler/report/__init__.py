"""The ways to show the result of analysis: in a terminal, as HTML, in TensorBoard, as tables and as metrics."""
