"""`tigon doctor`. Whatever may crash or hang is in `jobs`, and runs in child processes; the rest judges."""
