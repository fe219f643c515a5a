"""OpenMMLab: the model source `mmengine:CONFIG`."""
