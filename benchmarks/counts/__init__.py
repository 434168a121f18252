"""The host's work in one training step of the 1.2B Llama, counted on meta tensors. It needs no GPU.

python -m benchmarks.counts
"""
