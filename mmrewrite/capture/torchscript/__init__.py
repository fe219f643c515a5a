"""Capture with the TorchScript tracer. Nothing else in `capture` depends on TorchScript."""
