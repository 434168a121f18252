"""Calling a set-up, in fp32 or as it is, and running its examples alone."""
