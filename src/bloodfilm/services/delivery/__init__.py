"""Results leaving the store, and corrections coming back."""
