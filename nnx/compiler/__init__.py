"""The device-independent compiler: step -> graph -> passes -> a plan of fused kernels."""
