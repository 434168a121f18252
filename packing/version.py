"""The version, in a file of its own so that no module has to import the package that imports it."""

__version__ = "0.1.0"
