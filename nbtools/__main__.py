"""`python -m nbtools` is the same as the command `nbtools`."""

from nbtools.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
