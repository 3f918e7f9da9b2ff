"""Metrics, saved predictions and reports."""
