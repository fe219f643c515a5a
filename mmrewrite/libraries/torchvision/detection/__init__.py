"""torchvision's detectors, from the resizing of an image to the last box, and their operators."""
