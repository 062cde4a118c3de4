"""Records, enums and the finding table. It depends on NumPy alone."""
