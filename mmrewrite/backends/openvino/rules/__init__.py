"""Rules for what OpenVINO's reader and kernels lack, or compute differently."""
