"""Working with other people's models.

- `checkpoints` loads them, and `random_models` makes small ones. `anatomy` finds their parts.
- `experiments` runs one and leaves no trace, and `gradients` takes its gradients meanwhile.
- `devices`, `sharding` and `tensors` are tools. `internals` holds every private name of torch and transformers.
"""
