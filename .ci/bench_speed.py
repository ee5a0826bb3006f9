"""Times servers beside baselines. They take turns, so that all meet the same load on the machine."""

import asyncio
import json
import os
import random
import re
import shutil
import sqlite3
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import AsyncExitStack, closing, contextmanager
from pathlib import Path
from statistics import median

from bench_client import documents_in, search, serving

EMPTY_SERVER = "from mcp.server.mcpserver import MCPServer; MCPServer('empty').run()"
# Each stands for a kind that is costly in a large folder of English.
HARD_QUERIES = ["encrpyt the volme", "rotate acess keyz automaticaly", "amazon_s3", "the_end", '"the"', '"*"']
HARD_QUERIES += ['"security group" rules', '"@the" rules']
HARD_QUERIES += ['"the" ' * 60, "generat*", "con*", '"cold start" OR podman']
RECORD = {"id": 0, "name": "web", "type": "instance", "state": "running", "region": "us-east-1", "owner": "admin"}
HARD_QUERIES.append(json.dumps([RECORD | {"id": number, "name": f"web-{number}"} for number in range(10)]))
FILTERED_CALLS = [{"files": True}, {"since": "2001-01-01"}, {"tag": "*"}, {"links_to": "unwritten"}, {"path": "!b*"}]
QUIET = 2.5  # seconds; also long enough for a server to trust an edited file's times
BASELINES = {
    "First index": ["a bare FTS5 table"],
    "Median search": ["a walk", "ripgrep"],
    "Quoted search": ["ripgrep"],
    "Handshake": ["an empty server"],
    "Restart to first answer": ["an empty server"],
    "Index size, MB": ["the folder"],
}


class Figures:
    def __init__(self):
        self.values = defaultdict(lambda: defaultdict(list))

    def add(self, figure, name, value):
        self.values[figure][name].append(value)

    @contextmanager
    def timing(self, figure, name):
        start = time.perf_counter()
        yield
        self.add(figure, name, time.perf_counter() - start)

    def show(self, servers):
        for figure, values in self.values.items():
            medians = {name: median(values[name]) for name in values}
            for server in filter(medians.get, servers):
                others = [name for name in medians if name != server and name in [*BASELINES.get(figure, []), *servers]]
                ratios = [f"{medians[server] / medians[name]:.2f} times {name}" for name in others]
                print(f"{figure:46}{server:10}{medians[server]:9.3f}  {', '.join(ratios)}")


def walk(folder):
    for entry in os.scandir(folder):
        if entry.is_dir(follow_symlinks=False):
            walk(entry.path)
        else:
            entry.stat(follow_symlinks=False)


def ripgrep(folder, text):
    subprocess.run(["rg", "-i", "-F", "-n", "--", text, folder], capture_output=True)


def bare_index(documents):
    with tempfile.TemporaryDirectory() as scratch, closing(sqlite3.connect(Path(scratch, "bare"))) as db, db:
        db.execute("CREATE VIRTUAL TABLE files USING fts5(text)")
        db.executemany("INSERT INTO files VALUES (?)", ([path.read_text(errors="replace")] for path in documents))


def counter_of(server, file, name):
    """One of the numbers that Linux keeps of a server's process."""
    children = "".join(path.read_text() for path in Path("/proc/self/task").glob("*/children")).split()
    (pid,) = [pid for pid in children if str(server) in Path(f"/proc/{pid}/cmdline").read_text()]
    return int(re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{pid}/{file}").read_text())[1])


def peak_megabytes(server):
    return counter_of(server, "status", "VmHWM") / 1024


async def bytes_written(server):
    """All that the server has written, once it has written nothing for a while."""
    while True:
        before = counter_of(server, "io", "wchar")
        await asyncio.sleep(QUIET)
        if counter_of(server, "io", "wchar") == before:
            return before


def megabytes(paths):
    return sum(path.stat().st_size for path in paths) / 1e6


async def time_searches(figures, clients, folder, queries):
    async def time_call(figure, **arguments):
        names.reverse()  # whoever goes first is a little slower
        for name in names:
            with figures.timing(figure, name):
                await search(clients[name], **arguments)

    names = list(clients)
    for query in queries:
        await time_call("Median search", query=query)
        with figures.timing("Median search", "a walk"):
            walk(folder)
        with figures.timing("Median search", "ripgrep"):
            ripgrep(folder, query)
    for query in queries[:11]:
        word = max(query.replace('"', " ").split(), key=len).strip("?")
        await time_call("Quoted search", query=f'"{word}"')
        await time_call("The same word, with newest", query=word, newest=True)
        with figures.timing("Quoted search", "ripgrep"):
            ripgrep(folder, word)
    for query in HARD_QUERIES * 4:
        await time_call(query[:40], query=query)
    for arguments in FILTERED_CALLS * 5:
        await time_call(f"List with {arguments}", query="", **arguments)


def add_line(document):
    with document.open("a") as file:
        file.write("\nOne more line.\n")


def cut_line(document):
    lines = document.read_bytes().strip().split(b"\n")
    lines.remove(max(lines, key=len))
    document.write_bytes(b"\n".join(lines))


async def time_edits(figures, name, client, server, cache, documents, queries):
    """One server at a time, so that what it does in the background slows only its own next search."""
    draw = random.Random(0)
    await search(client, queries[0])  # catches up with the edits made for the others
    for kind, edit in {"an added line": add_line, "a cut line": cut_line}.items():
        for document, query in zip(draw.sample(documents, 5), queries, strict=False):
            before = await bytes_written(server)
            edit(document)
            with figures.timing(f"A search after {kind}", name):
                await search(client, query)
            written = await bytes_written(server) - before
            figures.add(f"Written for {kind}, in indexes", name, written / 1e6 / megabytes(cache.iterdir()))
    for document, query in zip(draw.sample(documents, 5), queries, strict=False):
        cut_line(document)
        with figures.timing("A search after each of five quick cuts", name):
            await search(client, query)
    for query in queries[:3]:
        await bytes_written(server)
        for document in draw.sample(documents, min(300, len(documents))):
            cut_line(document)
        with figures.timing("A search after 300 edits", name):
            await search(client, query)
    await bytes_written(server)
    figures.add("Peak memory after the edits, MB", name, peak_megabytes(server))


async def time_starts(figures, servers, folder, scratch, queries, exclude):
    empty = scratch / "empty.py"
    empty.write_text(EMPTY_SERVER)
    for query in queries[:9]:
        for name, server in {"an empty server": empty, **servers}.items():
            start = time.perf_counter()
            async with serving(server, folder, scratch / name, exclude) as client:
                figures.add("Handshake", name, time.perf_counter() - start)
                if server != empty:
                    await search(client, query)
                figures.add("Restart to first answer", name, time.perf_counter() - start)


async def report_speed(servers, original, queries, exclude):
    figures = Figures()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        folder = shutil.copytree(original, scratch / "folder")  # since some documents are edited
        documents = documents_in(folder)
        bare_index(documents)  # warms the disk cache for all
        with figures.timing("First index", "a bare FTS5 table"):
            bare_index(documents)
        async with AsyncExitStack() as stack:
            clients = {}
            for name, server in servers.items():
                clients[name] = await stack.enter_async_context(serving(server, folder, scratch / name, exclude))
                with figures.timing("First index", name):  # before the next server starts on its own
                    await search(clients[name], queries[0])
            await time_searches(figures, clients, folder, queries)
            for name, server in servers.items():
                figures.add("Peak memory, MB", name, peak_megabytes(server))
                figures.add("Index size, MB", name, megabytes((scratch / name).iterdir()))
            figures.add("Index size, MB", "the folder", megabytes(documents))
            for name, server in servers.items():
                await time_edits(figures, name, clients[name], server, scratch / name, documents, queries)
        await time_starts(figures, servers, folder, scratch, queries, exclude)
    print(f"{original.name}, in seconds unless stated:")
    figures.show(servers)
