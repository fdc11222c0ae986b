"""Starts ranks as processes, and supervises them."""
