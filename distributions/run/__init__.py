"""Starts, finds and stops a distribution's server."""
