"""Bytes on the wire: SSE framing, JSON and compression."""
