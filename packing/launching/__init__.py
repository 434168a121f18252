"""Attaching to someone else's command, for `packing check -- COMMAND` and `packing run -- COMMAND`.

The command runs as it is, in its own environment, with one more folder on `PYTHONPATH`. So each of its Python processes
runs `startup/sitecustomize` first, which loads this library from where it lies once that process has imported torch.

- In our process, `command` starts and stops the job, and makes one report of what its ranks found.
- In the job's, `attach` steps in where training begins.

The two sides talk through files in a temporary folder.
"""
