"""`packing-lab gpu`: check and time the kernels, a step, a trainer and the views on this machine's accelerator."""
