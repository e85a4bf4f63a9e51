"""Every option, defined once and in immutable pydantic models that group them by subject."""
