"""What the detector feeds a set-up: rows and their examples, probes, and how far those go."""
