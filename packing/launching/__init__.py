"""Attaching to someone else's command, for `packing check -- COMMAND` and `packing run -- COMMAND`.

The command runs as it is, in its own environment, with one more folder on `PYTHONPATH`. So each of its Python processes
runs `startup/sitecustomize` first, which loads this library from where it lies once that process has imported torch.

- In our process, `processes` starts and stops the job, and `verdict` makes one report of what its ranks found.
- In the job's, `checked` or `packed` steps in where training begins, with the tools of `hooks`. `loop` judges a job
  that has no Trainer.

The two sides talk through files in a temporary folder.
"""
