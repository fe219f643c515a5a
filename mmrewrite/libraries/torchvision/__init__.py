"""torchvision: the model source `torchvision:NAME`, and rules for its models and operators."""
