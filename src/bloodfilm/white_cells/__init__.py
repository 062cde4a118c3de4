"""White cells: observation, classification, counts and flags."""
