"""Sheets as labs save them."""
