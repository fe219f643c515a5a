"""OpenMMLab's classifiers, segmenters and detectors as tasks, with their test pipelines."""
