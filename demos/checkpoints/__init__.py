"""Admitting and holding the models that visitors ask for, and the worker on which they take turns."""
