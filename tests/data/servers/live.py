"""Uses a server between real nodes, as people would, and prints the first harm that it does.

live.py SECONDS HOME_PORT TERMINAL_PORT COMMAND..., in a folder with net.toml. It knows nothing of the tester.
"""
import os, signal, socket, subprocess, sys, time

WAIT, HOME, TERMINAL, COMMAND = float(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:]
running, due = {}, {"LAB": [], "SHOP": []}


def start(node):
    command = ["outernet", "up", "net.toml", "--node", node]
    running[node] = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, start_new_session=True)
    next(line for line in running[node].stderr if b"listening" in line)


def stop(node):
    process = running.pop(node)
    try:
        os.killpg(process.pid, signal.SIGKILL)
    except ProcessLookupError:
        pass
    process.wait()


def soon(holds, harm):
    deadline = time.monotonic() + WAIT
    while not holds():
        assert time.monotonic() < deadline, harm
        time.sleep(0.01)


def wire(body):
    return b"DATA\n" + body.replace(b"\\", b"\\\\").replace(b".", b"\\.") + b".\n"


class Client:
    def __init__(self, to=None, port=HOME):
        self.socket = socket.create_connection(("127.0.0.1", port), WAIT)
        self.replies = self.socket.makefile("rb")
        if to:
            assert self.ask(b"TO:%b\n" % to.encode()) == 100, f"{to} cannot be reached"

    def ask(self, command=b""):
        self.socket.sendall(command)
        return int(self.replies.readline()[:3] or 999)

    def send(self, to, body):
        assert self.ask(wire(body)) == 100, f"a message for {to} is refused"
        arrived(to, body)

    def close(self):
        self.replies.close()
        self.socket.close()


def arrived(to=None, *bodies):
    if to:
        due[to] += bodies
    for node, wanted in due.items():
        names = [name for name in os.listdir(node) if name[0] != "."]
        got = [open(f"{node}/{name}", "rb").read() for name in names]
        assert sorted(got) == sorted(wanted), f"{node} does not have what was confirmed"


def listens():
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", TERMINAL)) == 0


def use():
    lab = Client("LAB")
    for body in [b"hello\n", b"", b"a.\nb\\\n\\.\n\\", b"\n\n x \nQUIT\nTO:SHOP\n", bytes(range(256)) + b"\r\n", b"x" * 2_000_000]:
        lab.send("LAB", body)
    assert lab.ask(wire(b"refuse")) >= 300, "a refused message is confirmed"
    assert open("refused").read() == "\n", "a program has run twice"

    shop, twin = Client("SHOP"), Client("LAB")
    lab.socket.sendall(b"DATA\nfirst\n")
    time.sleep(0.5)
    shop.send("SHOP", b"for the shop")
    twin.send("LAB", b"second\n")
    assert lab.ask(b"half.\n") == 100, "a slow sender is refused"
    arrived("LAB", b"first\nhalf")
    twin.ask(b"QUIT\n")
    twin.close()
    time.sleep(0.1)
    lab.send("LAB", b"after the twin")

    person = Client("LAB", TERMINAL)
    for line in [b"TO:lab\n", b"TO:LABS\n", b"TO:SHO\n", b"help\n", b"\n", b"caf\xe9\n", b"x" * 500 + b"\n"]:
        assert 300 <= person.ask(line) < 400, "a slip is accepted, or ends the connection"
    person.send("LAB", b"after slips")
    assert Client(port=TERMINAL).ask(wire(b"QUIT\nfor nobody")) == 302, "a message with no session is accepted"
    assert person.ask(b"QUIT\n") == 200 and person.ask(wire(b"late")) == 302, "a session outlives its QUIT"
    piped = Client(port=TERMINAL)
    piped.socket.sendall(b"TO:LAB\nDATA\npiped.\nQUIT\n")
    piped.socket.shutdown(socket.SHUT_WR)
    assert piped.replies.read().split() == [b"100", b"100", b"200"], "netcat gets no replies"
    arrived("LAB", b"piped")

    cut = Client("LAB")
    cut.socket.sendall(b"DATA\nonly\nhalf")
    time.sleep(0.1)
    cut.close()
    time.sleep(0.3)
    lab.send("LAB", b"after a cut")
    tunnel = subprocess.run(["outernet", "connect", "LAB"], input=b"raw bytes\n", capture_output=True, timeout=WAIT)
    assert tunnel.returncode == 255 and not tunnel.stdout, "a tunnel is accepted that nobody carries"
    for _ in range(4):
        for client in [Client("SHOP", TERMINAL) for _ in range(20)]:
            client.close()
        time.sleep(0.2)

    running["LAB"].send_signal(signal.SIGSTOP)
    lab.socket.sendall(wire(b"never read"))
    time.sleep(1.5)
    shop.send("SHOP", b"while the lab is frozen")
    stop("LAB")
    assert 400 <= lab.ask() < 500, "a lost message is confirmed, or never answered"
    person = Client("SHOP", TERMINAL)
    code = person.ask(b"TO:LAB\n")
    assert code != 999 and (300 <= code < 400 or person.ask(wire(b"astray")) >= 300), "a node that is off takes a message"
    start("LAB")
    Client("LAB").send("LAB", b"back again")


try:
    for node in ["LAB", "SHOP", "HOME"]:
        os.makedirs(node)
        start(node)
    table = subprocess.check_output(["outernet", "test", "net.toml", "--node", "MINE", "--table"])
    running["MINE"] = subprocess.Popen(COMMAND, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True)
    running["MINE"].stdin.write(table)
    running["MINE"].stdin.close()
    try:
        soon(listens, "it does not listen")
        use()
    except (AssertionError, OSError, ValueError, subprocess.TimeoutExpired) as harm:
        print(harm)
finally:
    for node in list(running):
        stop(node)
