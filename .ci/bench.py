"""Scores the real server over stdio on a folder and its questions, and with --speed times it beside baselines.

Each line of QUESTIONS is {"query": ..., "gold": [{"path": ..., "lines": [first, last]}]}; "lines" is optional.
Give several pairs to score them together. --speed needs ripgrep, and Linux for the memory figure.
"""

import argparse
import asyncio
import json
import os
import re
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager, closing
from pathlib import Path
from statistics import mean, median

from mcp import Client, StdioServerParameters

SERVER = Path(__file__).resolve().parent.parent / "server.py"
EMPTY_SERVER = "from mcp.server.mcpserver import MCPServer; MCPServer('empty').run()"


@asynccontextmanager
async def serving(folder, cache, arguments=(str(SERVER),)):
    env = {"DOCS_DIR": str(folder), "DOCS_CACHE": str(cache)}
    async with Client(StdioServerParameters(command=sys.executable, args=list(arguments), env=env)) as client:
        yield client


async def search(client, query):
    """The hits from a complete index."""
    while True:
        reply = await client.call_tool("search_docs", {"query": query})
        if reply.is_error:
            sys.exit(reply.content[0].text)
        if "still indexing" not in reply.structured_content["note"]:
            return reply.structured_content["result"]


# Quality


def is_near(hit, gold):
    first, last = gold.get("lines", (1, sys.maxsize))
    return hit["path"] == gold["path"] and first - 5 <= hit["line"] <= last + 5


async def scores(folder, questions, cache, show_misses):
    """For each question: hit@5, reciprocal rank, line@5."""
    rows = []
    async with serving(folder, cache) as client:
        for question in questions:
            hits = await search(client, question["query"])
            paths = {gold["path"] for gold in question["gold"]}
            rank = next((rank for rank, hit in enumerate(hits, 1) if hit["path"] in paths), 0)
            near = any(is_near(hit, gold) for hit in hits for gold in question["gold"])
            rows.append((rank > 0, 1 / rank if rank else 0, near))
            if show_misses and not near:
                print(f"miss: {question['query']}\n  gold: {question['gold']}")
                print("".join(f"  {hit['path']}:{hit['line']}: {hit['text'][:100]}\n" for hit in hits), end="")
    return rows


# Speed


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


async def seconds_awaiting(awaitable):
    start = time.perf_counter()
    await awaitable
    return time.perf_counter() - start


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


def peak_megabytes():
    children = "".join(path.read_text() for path in Path("/proc/self/task").glob("*/children")).split()
    return max(int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) for pid in children) / 1024


def report(name, pairs, baseline, unit="s"):
    ours, theirs = map(median, zip(*pairs, strict=True))
    print(f"{name:24}{ours:9.4f} {unit:3}{ours / theirs:6.2f} times {baseline} ({theirs:.4f} {unit})")


async def speed(folder, queries, cache):
    """Each figure is taken in turn with its baseline, so that both meet the same load on the machine."""
    documents = [path for path in folder.rglob("*") if path.suffix.lower() in (".md", ".markdown", ".mdx")]
    bare_index(documents)  # warms the disk cache for both
    async with serving(folder, cache) as client:
        first_index = await seconds_awaiting(search(client, queries[0]))
        report("First index", [(first_index, seconds(bare_index, documents))], "a bare FTS5 table")
        searches = [
            (await seconds_awaiting(search(client, query)), seconds(walk, folder), seconds(ripgrep, folder, query))
            for query in queries
        ]
        report("Median search", [(ours, walked) for ours, walked, _ in searches], "a walk")
        report("Median search", [(ours, grepped) for ours, _, grepped in searches], "ripgrep")
        words = [max(query.replace('"', " ").split(), key=len).strip("?") for query in queries[:11]]
        quoted = [(await seconds_awaiting(search(client, f'"{w}"')), seconds(ripgrep, folder, w)) for w in words]
        report("Quoted search", quoted, "ripgrep")
        print(f"{'Peak memory':24}{peak_megabytes():9.0f} MB")
    sizes = [sum(path.stat().st_size for path in paths) / 1e6 for paths in (Path(cache).iterdir(), documents)]
    report("Index size", [sizes], "the folder", "MB")
    handshakes, restarts = [], []
    for query in queries[:9]:
        start = time.perf_counter()
        async with serving(folder, cache, ["-c", EMPTY_SERVER]):
            empty = time.perf_counter() - start
        start = time.perf_counter()
        async with serving(folder, cache) as client:
            handshakes.append((time.perf_counter() - start, empty))
            await search(client, query)
            restarts.append((time.perf_counter() - start, empty))
    report("Handshake", handshakes, "an empty server")
    report("Restart to first answer", restarts, "an empty server")


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="+", type=Path, metavar="FOLDER QUESTIONS")
    parser.add_argument("--misses", action="store_true", help="print each question that missed, with its hits")
    parser.add_argument("--speed", action="store_true", help="also measure time, memory and size")
    arguments = parser.parse_args()
    if len(arguments.pairs) % 2:
        parser.error("each folder needs its file of questions")
    rows = []
    for folder, file in zip(arguments.pairs[::2], arguments.pairs[1::2], strict=True):
        questions = [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines() if line.strip()]
        with tempfile.TemporaryDirectory() as cache:
            if arguments.speed:
                await speed(folder.resolve(), [question["query"] for question in questions], cache)
            rows += await scores(folder.resolve(), questions, cache, arguments.misses)
    hit, reciprocal_rank, line = map(mean, zip(*rows, strict=True))
    print(f"{len(rows)} questions: hit@5 {hit:.3f}, MRR@5 {reciprocal_rank:.3f}, line@5 {line:.3f}")


if __name__ == "__main__":
    asyncio.run(main())
