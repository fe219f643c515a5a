"""Run a deployed task on files and texts, and score it on a data set or against PyTorch."""
