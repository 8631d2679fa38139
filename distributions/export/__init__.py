"""A distribution for use on another machine."""
