"""Timing, memory use, hardware limits and reports."""
