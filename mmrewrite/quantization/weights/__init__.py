"""The precisions `int8_weights` and `int4`: weights in blocks, with no calibrated activations."""
