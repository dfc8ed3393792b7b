"""HTTP callers that cost so little that the server is what is measured."""

import asyncio
import re
from urllib.parse import urlsplit

import timing
from workloads import IN_FLIGHT


async def post_rates(url: str, token: str) -> list[float]:
    """Each caller posts a number as JSON on a connection that stays open, and gets it back."""
    address = urlsplit(url)
    idle = [await asyncio.open_connection(address.hostname, address.port) for _ in range(IN_FLIGHT)]
    head = f"POST / HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\nContent-Type: application/json\r\n".encode()

    async def call(x: int) -> int:
        reader, writer = link = idle.pop()
        writer.write(b"%sContent-Length: %d\r\n\r\n%d" % (head, len(str(x)), x))
        reply = await reader.readuntil(b"\r\n\r\n")
        if not reply.startswith(b"HTTP/1.1 200"):
            raise ValueError(f"unexpected reply: {reply!r}")
        if length := re.search(rb"(?i)content-length: (\d+)", reply):
            body = await reader.readexactly(int(length[1]))
        else:
            body = (await reader.readuntil(b"\r\n0\r\n\r\n")).split()[1]
        idle.append(link)
        return int(body)

    return await timing.in_flight_rates(call)
