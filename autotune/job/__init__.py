"""Starts and supervises the user's process, and listens to the probe inside it."""
