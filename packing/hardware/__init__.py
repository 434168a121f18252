"""What `packing-lab gpu` checks and times of the library: its kernels, a training step and a trainer."""
