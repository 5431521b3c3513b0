#!/usr/bin/env python3
"""The statement's proxy as a server: proxy.py FILE NODE.

It listens on the node's links and terminals, and routes by the node's `routes`. Each session has a
connection of its own to the next hop, and each reply is the next hop's.
"""
import asyncio
import functools
import re
import sys
import tomllib

Link = tuple[asyncio.StreamReader, asyncio.StreamWriter]

with open(sys.argv[1], "rb") as file:
    NETWORK = tomllib.load(file)
NAME = sys.argv[2]
NODE = NETWORK["nodes"][NAME]
ROUTES = {NAME: 0} | {route["to"]: route["port"] for route in NODE["routes"]}
ENDS = [[end.split(":") for end in link] for link in NETWORK["links"]]
NEIGHBOURS = {int(a[1]): b for pair in ENDS for a, b in (pair, pair[::-1]) if a[0] == NAME}


def address(node: str, port: int | str) -> tuple[str, int]:
    host, base = NETWORK["nodes"][node]["address"].rsplit(":", 1)
    return host, int(base) + int(port)


async def read_body(reader: asyncio.StreamReader) -> bytes:
    """With its escapes and its last dot, as it must go on."""
    body = b""
    while True:
        line = await reader.readuntil(b"\n")
        body += line
        if re.sub(rb"\\.", b"x", line).endswith(b".\n"):
            return body


async def ask(link: Link, command: bytes) -> str:
    link[1].write(command)
    reply = (await link[0].readuntil(b"\n"))[:3].decode()
    return "100" if reply == "101" else reply


class Session:
    def __init__(self, port: int) -> None:
        self.port, self.is_open = port, False
        self.link: Link | None = None

    async def end(self) -> None:
        link, self.link, self.is_open = self.link, None, False
        if link:
            await ask(link, b"QUIT\n")
            link[1].close()

    async def to(self, name: str) -> str:
        port = ROUTES.get(name)
        if port is None:
            return "301"
        if port == self.port:
            return "303"
        await self.end()
        self.is_open = True
        if port == 0:
            return "101"
        self.link = await asyncio.open_connection(*address(*NEIGHBOURS[port]))
        return await ask(self.link, f"TO:{name}\n".encode())

    async def command(self, line: bytes, reader: asyncio.StreamReader) -> str:
        if line.startswith(b"TO:"):
            return await self.to(line[3:-1].decode(errors="replace"))
        if line == b"DATA\n":
            body = await read_body(reader)
            if self.link:
                return await ask(self.link, line + body)
            return "101" if self.is_open else "302"
        if line == b"QUIT\n":
            reply = "200" if self.is_open else "302"
            await self.end()
            return reply
        return "300"


async def serve(port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    session = Session(port)
    try:
        while True:
            reply = await session.command(await reader.readuntil(b"\n"), reader)
            writer.write(f"{reply}\n".encode())
            await writer.drain()
    except (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
        writer.close()
        if session.link:
            session.link[1].close()


async def main() -> None:
    for port in [*NEIGHBOURS, *NODE.get("terminals", [])]:
        await asyncio.start_server(functools.partial(serve, port), *address(NAME, port))
    print(f"listening: {NAME}", file=sys.stderr, flush=True)
    await asyncio.Event().wait()


asyncio.run(main())
