"""Process groups and their eager operations."""
