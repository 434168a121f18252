"""Hosting, limits, and the worker on which models take turns."""
