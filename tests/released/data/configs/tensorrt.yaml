_base_: tensorrt
onnx_config: {input_names: [input], dynamic_axes: {input: {0: batch, 2: height}}}
backend_config:
  build_engine: false
  common_config: {fp16_mode: false, max_workspace_size: 1048576}
  model_inputs:
    - input_shapes:
        input: {min_shape: [1, 2, 4, 5], opt_shape: [1, 2, 6, 5], max_shape: [4, 2, 16, 5]}
