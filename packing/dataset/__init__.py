"""Applying a plan to Arrow data: `packer` has `pack_dataset`, which makes `rows` from a `source`."""
