"""The log of saves and loads, and the checks that read it."""
