"""What the tests share: a scripted upstream on a real socket, and builders and readers for each API."""
