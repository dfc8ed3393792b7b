"""Bearer tokens. Each says whose it is, so that resume knows which task has used a service or the store."""

from hashlib import blake2b

VARIABLE = "RHAPSODY_TOKEN"


def derive(secret: bytes, purpose: str) -> str:
    return blake2b(purpose.encode(), key=secret, digest_size=20).hexdigest()


def mint(secret: bytes, holder: int) -> str:
    return f"rh{holder}_{derive(secret, str(holder))}"


def holder_of(secret: bytes, token: str) -> int | None:
    """None if the token is not the run's."""
    from hmac import compare_digest

    try:
        holder = int(token[2:24].partition("_")[0])
    except ValueError:
        return None
    return holder if token.isascii() and compare_digest(token, mint(secret, holder)) else None
