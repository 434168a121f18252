"""The lessons are the TOML files in this folder; docs/contributing.md describes their fields."""
