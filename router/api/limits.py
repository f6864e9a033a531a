"""How much one request may ask for. docs/api.md states these, and those of tools and schemas."""

MAX_BODY_BYTES = 16 * 2**20
MAX_NESTING = 200  # the JSON parser's own
MAX_MESSAGES = 50_000  # and parts of one message
MAX_SAMPLES = 128  # `n`
MAX_CHOICES = 1024  # prompts times `n`
MAX_LOGPROBS = 2**22  # that several choices may come to; the router holds them until the client reads
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_COUNTED_TOKENS = 2**20
