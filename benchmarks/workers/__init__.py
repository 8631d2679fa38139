"""Engines that are libraries, each in a process of its own that answers lines of JSON."""
