"""Worker processes that can be killed, and how searches share them."""
