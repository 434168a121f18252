"""Why it is wrong. A cause is named only after an experiment has shown it."""
