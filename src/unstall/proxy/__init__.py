"""All of a turn's I/O: the server, routing, the upstream, the client, and the one loop that drives a turn."""
