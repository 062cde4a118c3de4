"""The SQLite file that everything in OUT derives from."""
