"""What one client may ask of the server, and the refusal past that."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 16 * 2**20
    image_pixels: int = 25_000_000
    """Of all the images in one request together, once decoded."""
    batch: int = 256
    """Inputs in one request."""
    queue: int = 1024
    """Inputs that are waiting for the model."""
    body_seconds: float = 30
    """For a request's body to arrive."""

    @property
    def held_bytes(self) -> int:
        """Of all the requests in progress together."""
        return 8 * self.body_bytes


class Refusal(Exception):
    """Becomes an HTTP error reply."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
