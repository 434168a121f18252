"""The whole page, put together from the views and the lessons: its layout, events, links and endpoints."""
