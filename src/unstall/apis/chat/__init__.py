"""Chat Completions: reading a reply, building a retry, splicing two attempts."""
