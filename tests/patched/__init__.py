"""Tests that need a monkey-patched process."""
