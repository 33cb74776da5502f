"""Identities that only the clouds' own libraries can find or use. Each library is imported when a
URL needs it."""
