"""Admitting and holding the models that visitors ask for."""
