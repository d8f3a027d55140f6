"""Services that every layer uses: files, streams, timing, GPUs and coordination between processes."""
