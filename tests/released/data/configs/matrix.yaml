models:
  - {name: conv, model: "stored_models:ConvNet", inputs: [1x2x6x5]}
  - {name: misfit, model: "stored_models:ConvNet", inputs: [1x3x6x5]}
backends: [torchscript]
precisions: [fp32, fp16]
exclude: [{model: misfit, precision: fp16}]
timeout: 600
