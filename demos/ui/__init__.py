"""The page: its layout, its events, its panels and their markup."""
