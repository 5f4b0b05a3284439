"""An outcome becomes a log line, metrics and the status page."""
