#!/usr/bin/env python3
"""The statement's proxy as a server: proxy.py FILE NODE, or proxy.py < TABLE.

It listens on the node's links and terminals, and routes by the node's `routes`. Each session has a
connection of its own to the next hop, and each reply is the next hop's.
"""
import asyncio
import functools
import re
import sys
import tomllib

Link = tuple[asyncio.StreamReader, asyncio.StreamWriter]
LONGEST_LINE = 1 << 26
BROKEN = (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError)

ROUTES: dict[str, int] = {}
# By port: where this server listens, and where its neighbour does.
ADDRESSES: dict[str, dict[int, tuple[str, int]]] = {"listen": {}, "peer": {}}


def read_table() -> None:
    for kind, *words in map(str.split, sys.stdin):
        if kind == "route":
            ROUTES[words[0]] = int(words[1])
        elif kind in ADDRESSES:
            ADDRESSES[kind][int(words[0])] = (words[1], int(words[2]))


def read_network(path: str, name: str) -> None:
    with open(path, "rb") as file:
        network = tomllib.load(file)

    def address(node: str, port: int | str) -> tuple[str, int]:
        host, base = network["nodes"][node]["address"].rsplit(":", 1)
        return host, int(base) + int(port)

    node = network["nodes"][name]
    ROUTES.update({name: 0} | {route["to"]: route["port"] for route in node["routes"]})
    ends = [[end.split(":") for end in link] for link in network["links"]]
    peers = {int(a[1]): address(*b) for pair in ends for a, b in (pair, pair[::-1]) if a[0] == name}
    ADDRESSES["peer"] = peers
    ADDRESSES["listen"] = {port: address(name, port) for port in [*peers, *node.get("terminals", [])]}


async def read_body(reader: asyncio.StreamReader) -> bytes:
    """With its escapes and its last dot, as it must go on."""
    body = b""
    while True:
        line = await reader.readuntil(b"\n")
        body += line
        if re.sub(rb"\\.", b"x", line).endswith(b".\n"):
            return body


async def ask(link: Link, command: bytes) -> str:
    try:
        link[1].write(command)
        reply = (await link[0].readuntil(b"\n"))[:3].decode(errors="replace")
    except BROKEN:
        return "401" if command.startswith(b"DATA") else "400"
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
        if port == 0:
            self.is_open = True
            return "101"
        try:
            link = await asyncio.open_connection(*ADDRESSES["peer"][port])
        except OSError:
            return "400"
        if await ask(link, f"TO:{name}\n".encode()) != "100":
            link[1].close()
            # The old session has ended, which a 3xx would deny.
            return "400"
        self.link, self.is_open = link, True
        return "100"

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
    except BROKEN:
        writer.close()
        if session.link:
            session.link[1].close()


async def main() -> None:
    if sys.argv[1:]:
        read_network(*sys.argv[1:])
    else:
        read_table()
    for port, address in ADDRESSES["listen"].items():
        await asyncio.start_server(functools.partial(serve, port), *address, limit=LONGEST_LINE)
    print("listening: on each port", file=sys.stderr, flush=True)
    await asyncio.Event().wait()


asyncio.run(main())
