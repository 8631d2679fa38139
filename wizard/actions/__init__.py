"""Work that several commands share, as the user sees it."""
