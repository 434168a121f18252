"""What the app and the commands measure.

- A leak's effect on predictions and gradients (`divergence`), and on `attention`.
- What packing would gain (`forecast`), and what it does gain: `arms` are raced in `throughput`, and grown in `curve`.
- Whether all of it works on this `machine`.
"""
