"""Rules for PyTorch's operators, one file for each family."""
