"""The public data sets: their sources and fixed splits."""
