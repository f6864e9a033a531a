"""OpenAI's chat and text completions, as translations to a `Query` and from a `Reply`."""
