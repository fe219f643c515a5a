"""MONAI: a rule for its sliding-window inference. Its networks need none."""
