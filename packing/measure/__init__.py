"""Measuring throughput, divergence and attention."""
