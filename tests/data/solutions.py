"""Right solutions of the three problems, for the tester's tests to break: solutions.py FORMAT."""
import re
import sys


def outernet():
    lines = iter(sys.stdin.read().split("\n"))
    for count in iter(lambda: int(next(lines)), 0):
        routes, sessions, header = {}, {}, [None]

        def put(port, text):
            if port != 0:
                print(text if header[0] == port else f"#{port}\n{text}")
                header[0] = port

        for _ in range(count):
            name, port = next(lines).split()
            routes[name] = int(port)
        for line in iter(lambda: next(lines), "#-1"):
            if line[:1] == "#":
                source = int(line[1:])
                continue
            key = source
            if line[:3] == "TO:":
                target = routes.get(line[3:])
                if target is None:
                    put(source, 301)
                elif target == source:
                    put(source, 303)
                else:
                    put(sessions.get(key, 0), "QUIT")
                    sessions[key] = target
                    put(target, line)
                    put(source, 101 if target == 0 else 100)
            elif line == "DATA":
                body = [next(lines)]
                while not re.sub(r"\\.", "x", body[-1]).endswith("."):
                    body.append(next(lines))
                put(sessions.get(key, 0), "\n".join([line, *body]))
                put(source, {None: 302, 0: 101}.get(sessions.get(key), 100))
            elif line == "QUIT":
                put(sessions.get(key, 0), line)
                put(source, 302 if sessions.pop(key, None) is None else 200)
            else:
                put(source, 300)
        print("#-1")


def mta():
    rows, scenario = (line.split() for line in sys.stdin), 0
    for (count,) in rows:
        scenario, tables = scenario + 1, {}
        for _ in range(int(count)):
            name, entries = next(rows)
            tables[name] = [next(rows) for _ in range(int(entries))]
        print(f"Scenario # {scenario}")
        for number in range(int(next(rows)[0])):
            (here, *address), passed = next(rows), []
            while True:
                fits = [row[0] for row in tables[here] if all(x == "*" or x == y for x, y in zip(row[1:], address))]
                if here in passed or not fits or fits[0] == here:
                    break
                passed, here = passed + [here], fits[0]
            verdict = "circular routing detected by" if here in passed else "delivered to" if fits else "unable to route at"
            print(number + 1, "--", verdict, here)
        print()


def portal():
    rows = ([int(word) for word in line.split()] for line in sys.stdin)
    within = lambda address, row: all(a & m == t for a, t, m in zip(address, row[:4], row[4:8]))
    for _ in range(next(rows)[0]):
        own, table = next(rows), [next(rows) for _ in range(next(rows)[0])]
        special = [row for row in table if row[:8] == [0] * 4 + [255] * 4]
        for _ in range(next(rows)[0]):
            address = next(rows)
            found = [row for row in table if within(address, row)] + special
            print("direct delivery" if within(address, own) else " ".join(map(str, found[0][8:])) if found else "null")


globals()[sys.argv[1]]()
