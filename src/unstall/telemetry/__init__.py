"""An outcome becomes a log line, metrics, the status page and a capture."""
