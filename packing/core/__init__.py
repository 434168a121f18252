"""What a packed row is, and the way from examples to a batch and back.

- `segments`: the one definition of a row. `labels`: which tokens of an example carry loss.
- `collate`: examples -> a batch. `batch`: a batch -> its examples. `show` draws one.
- `errors` and `display` are tools for the rest of the library.

`errors`, `segments`, `labels` and `display` load no torch.
"""
