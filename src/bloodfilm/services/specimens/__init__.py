"""Specimens and their patients: merging, splitting, and details sheets."""
