"""`python -m tigon`, the same as the `tigon` command."""

from tigon.cli import main

if __name__ == "__main__":
    main()
