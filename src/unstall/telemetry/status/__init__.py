"""The status page. `figures` sums up the metrics, `history` adds what they lack, and `page` and `chart` draw it."""
