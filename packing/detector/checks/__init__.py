"""The checks. Each takes a trial, and returns a `Result`."""
