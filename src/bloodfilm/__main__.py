"""`python -m bloodfilm`."""

from bloodfilm.cli import main

if __name__ == "__main__":
    main()
