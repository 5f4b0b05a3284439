"""One folder for each API."""
