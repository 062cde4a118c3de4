"""Concluding one specimen from its observations and edits. It is quick, and runs after each change."""
