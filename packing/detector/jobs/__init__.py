"""Checking a whole job: a `Trainer` with its loader and step, or a plain loop."""
