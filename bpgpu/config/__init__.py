"""Settings: their declaration, validation and limits."""
