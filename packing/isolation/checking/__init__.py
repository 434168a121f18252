"""The self-check: a real call, packed, against the untouched model on the same examples.

`kinds` says when a check is due, `subsets` what the untouched model is given, and `outputs` how results are compared.
`check` puts them together.
"""
