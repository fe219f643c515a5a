"""The operators that litert-torch 0.10 brings to LiteRT's kernels, and torch doesn't decompose.

Asking litert-torch would take its import, and it also lowers some to operators that have no kernel.
"""

_NAMES = """
    abs acos acosh add asin asinh atan atan2 atanh ceil clamp cos cosh div elu erf exp expm1 floor
    fmod gelu hardswish hardtanh isinf isnan leaky_relu log log10 log1p log2 maximum minimum mul neg
    pow reciprocal relu remainder round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc

    eq ge gt le lt ne where bitwise_and bitwise_not bitwise_or bitwise_xor logical_and logical_not
    logical_or

    amax amin any argmax argmin cumsum linalg_vector_norm max mean min prod sum topk var.correction
    var_mean.correction _log_softmax _softmax

    _to_copy alias arange as_strided cat clone constant_pad_nd copy detach diagonal empty expand
    fill flip full full_like lift_fresh_copy permute repeat roll scalar_tensor select select_scatter
    slice slice_scatter split_with_sizes squeeze unfold unsqueeze view

    embedding gather index index_put index_select scatter.src scatter.value

    addmm bmm convolution einsum mm _cdist_forward

    _native_batch_norm_legit.no_stats _native_batch_norm_legit_no_training native_dropout
    native_group_norm native_layer_norm

    _adaptive_avg_pool2d _adaptive_avg_pool3d avg_pool2d avg_pool3d max_pool2d max_pool3d
    grid_sampler_2d reflection_pad1d reflection_pad2d upsample_bilinear2d.vec upsample_nearest2d.vec
"""

OPERATORS = frozenset(_NAMES.split())  # a name without an overload stands for all of them
