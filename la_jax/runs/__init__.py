"""What all long jobs share. This imports nothing, so that a command gets at `signals` at once."""
