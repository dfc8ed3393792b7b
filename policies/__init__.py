"""Policies read a view and return decisions. They are loaded by name."""
