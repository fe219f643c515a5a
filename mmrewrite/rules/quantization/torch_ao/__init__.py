"""Capture a model that `torch.ao` has quantized, with its integer weights as they are.

`torch.export` has neither quantized tensors nor packed weights. While it traces, `Quantized` and
`Packed` stand in for them, and each of their operators is DQ, the float operator, and Q.
"""
