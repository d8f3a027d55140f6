"""The jobs that the doctor's child processes run. Each module has a `run(log, **arguments)`."""
