"""Builds a distribution's venv, conda prefix or image."""
