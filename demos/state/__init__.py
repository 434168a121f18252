"""Settings, links, samples and the chosen row."""
