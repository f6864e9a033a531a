"""How much one request may ask for. docs/api.md states these."""

MAX_BODY_BYTES = 16 * 2**20
MAX_MESSAGES = 50_000
MAX_SAMPLES = 128  # `n`
MAX_CHOICES = 1024  # prompts times `n`
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
