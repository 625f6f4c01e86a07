"""Running searches, publishing their winners, and telling listeners about both."""
