"""The status page. `figures` sums up the metrics, `history` adds when things happened, and `page` renders both."""
