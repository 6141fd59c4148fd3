"""The filesystem and its cache, in terms of nodes. It knows neither engine."""
