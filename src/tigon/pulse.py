"""A count that long work raises now and then, so that slow is not taken for stuck."""

count = 0


def beat() -> None:
    global count
    count += 1
