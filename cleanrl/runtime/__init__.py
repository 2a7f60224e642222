"""What runs around an algorithm: flags, envs, storage, logs and files. The scripts and the tools share it.

Only `torch_backend`, `torch_kernels`, `jax_backend`, `playground` and `distributed` import a framework.
"""
