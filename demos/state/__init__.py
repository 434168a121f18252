"""Settings, uploads and samples."""
