"""What the views are made of: panels, controls, markup and formulas."""
