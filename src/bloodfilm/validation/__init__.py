"""Comparing bloodfilm with a lab's own manual counts."""
