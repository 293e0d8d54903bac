"""A hosted provider's prompt cache."""
