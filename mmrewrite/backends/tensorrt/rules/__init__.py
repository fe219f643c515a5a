"""Keep a model within TensorRT's limits, with the same results."""
