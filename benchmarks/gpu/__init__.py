"""Everything that needs a GPU, in one command: the kernels, a training step, a whole trainer and the app's views.

python -m benchmarks.gpu -o DIR            # all parts
python -m benchmarks.gpu -o DIR step       # one part; DIR/report.json keeps the others

It needs no network. Without a GPU, the same code rehearses at a small size on the CPU.
"""
