"""Schedules sequences and samples their tokens. Token ids in, token ids out, and no torch."""
