"""From the settings to what the views draw: examples, tokens, rows, and the forecast for a job."""
