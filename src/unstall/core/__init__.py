"""Everything that decides, and nothing that does I/O: bytes in, bytes and verdicts out."""
