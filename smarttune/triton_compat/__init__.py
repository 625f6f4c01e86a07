"""Every use of Triton's private API. A new release of Triton should need changes here alone."""
