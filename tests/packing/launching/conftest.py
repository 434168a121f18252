collect_ignore = ["job.py"]  # a script, which runs when it is imported
