"""What differs between vLLM releases."""

NEWEST_RELEASE = "0.35.0"
