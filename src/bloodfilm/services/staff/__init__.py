"""A lab's staff: accounts, sessions, consultations between people, and the history of who did what."""
