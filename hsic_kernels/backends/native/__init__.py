"""The back ends whose kernels are compiled from csrc during installation."""
