"""Rules for torchvision."""
