"""Moving data toward the reader: from the origin to the store, and on to the page cache."""
