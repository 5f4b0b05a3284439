"""Everything that decides. It knows no API and does no I/O. Start reading at `turn`."""
