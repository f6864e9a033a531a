"""OpenAI's Responses API without its stored state, as translations to a `Query` and from a `Reply`."""
