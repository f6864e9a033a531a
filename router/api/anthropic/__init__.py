"""Anthropic's Messages API, as translations to a `Query` and from a `Reply`."""
