"""Builders of figures, most as Plotly dicts. Colours are CSS variables, and no label holds users' text."""
