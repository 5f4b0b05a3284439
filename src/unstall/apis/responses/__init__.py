"""Responses: reading a reply, building a retry, splicing two attempts."""
