"""The outputs that mmdeploy gives for each `codebase_config.task`, from a model's own `predict`."""
