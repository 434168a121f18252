"""From a user's file to token ids and labels.

1. `reading` drives it. `formats` turns a file into *records*, with `binary`, `csv_records` and `json_records`.
2. `recognising` finds each record's schema among `schemas`, which make an *example* of its `columns` and `messages`.
3. `tokenizing` gives each example its tokens and labels. `chat` and `templates` do the part of conversations.
"""
