"""ncnn, through the pnnx converter."""
