"""What a visitor takes home: a script, the commands, and the archive that holds all they need."""
