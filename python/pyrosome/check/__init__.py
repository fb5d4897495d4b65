"""`torchrun --nproc-per-node GPUS -m pyrosome.check` proves the GPU path on the machine at hand, and times it."""
