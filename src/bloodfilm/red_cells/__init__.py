"""Red cells, platelets and parasites: observation, classification, counts and flags."""
