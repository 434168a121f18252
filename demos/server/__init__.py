"""Hosting and limits."""
