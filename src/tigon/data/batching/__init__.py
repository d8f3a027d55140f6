"""The order of samples, their packing into micro-batches, and the loader that prefetches them."""
