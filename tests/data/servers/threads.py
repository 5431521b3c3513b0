"""A right server with a thread for each client, for the tester's tests to break. It reads its table."""
import os, re, socket, sys, threading, time

ROUTES, LISTEN, PEERS = {}, {}, {}
for kind, *words in map(str.split, sys.stdin):
    if kind == "route":
        ROUTES[words[0].encode()] = int(words[1])
    elif kind != "name":
        (LISTEN if kind == "listen" else PEERS)[int(words[0])] = (words[1], int(words[2]))
SHARED, LOCK = {}, threading.Lock()


class Hop:
    def __init__(self, port):
        self.socket = socket.create_connection(PEERS[port])
        self.replies = self.socket.makefile("rb")

    def ask(self, command):
        try:
            self.socket.sendall(command)
            reply = self.replies.readline()
        except OSError:
            reply = b""
        return int(reply[:3] or 401)

    def close(self):
        self.replies.close()
        self.socket.close()


class Session:
    is_open, hop = False, None

    def end(self):
        if self.hop:
            self.hop.ask(b"QUIT\n")
            self.hop.close()
        self.is_open, self.hop = False, None

    def to(self, name, source):
        port = ROUTES.get(name)
        if port is None:
            return 301
        if port == source:
            return 303
        self.end()
        if port == 0:
            self.is_open = True
            return 101
        try:
            hop = Hop(port)
        except OSError:
            return 400
        if hop.ask(b"TO:" + name + b"\n") > 101:
            return 400
        self.is_open, self.hop = True, hop
        return 100

    def data(self, body):
        if not self.hop:
            return 101 if self.is_open else 302
        code = self.hop.ask(b"DATA\n" + body)
        return 100 if code < 200 else code


def read_body(lines):
    body = []
    for line in lines:
        body.append(line)
        if re.sub(rb"\\.", b"x", line).endswith(b".\n"):
            return b"".join(body)
    raise EOFError


def answer(session, line, lines, port):
    if line.startswith(b"TO:"):
        return session.to(line[3:].rstrip(b"\r\n"), port)
    if line == b"DATA\n":
        return session.data(read_body(lines))
    if line.rstrip(b"\r\n") == b"QUIT":
        code = 200 if session.is_open else 302
        session.end()
        return code
    return 300


def serve(client, port):
    session = Session()
    with client, client.makefile("rb") as lines:
        try:
            for line in lines:
                client.sendall(b"%d\n" % answer(session, line, lines, port))
        except (OSError, EOFError):
            pass
    if session.hop: session.hop.close()


def accept(server, port):
    while True:
        threading.Thread(target=serve, args=(server.accept()[0], port)).start()


for port, address in LISTEN.items():
    threading.Thread(target=accept, args=(socket.create_server(address), port)).start()
threading.Event().wait()
