"""Measures the real server over stdio, on folders and their questions.

Each line of QUESTIONS is {"query": ..., "gold": [{"path": ..., "lines": [first, last]}], "reworded": ...};
"lines" and "reworded" are optional. Give - for a folder without questions, and several pairs to score them together.
--speed needs ripgrep, and Linux for the memory and the bytes written.
"""

import argparse
import asyncio
import json
import subprocess
import tempfile
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import mean

from bench_client import SERVER, serving
from bench_quality import score_first_questions, score_known_items, score_questions
from bench_speed import report_speed


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="+", type=Path, metavar="FOLDER QUESTIONS")
    parser.add_argument("--misses", action="store_true", help="print each query that missed, with its hits")
    parser.add_argument("--known", action="store_true", help="also ask for names, headings and quotes from the folder")
    parser.add_argument("--speed", action="store_true", help="measure time, memory, size and writes instead")
    parser.add_argument("--first", type=int, metavar="N", help="instead, ask N questions of servers with no index yet")
    parser.add_argument("--exclude", default="", help="with --speed, the value of DOCS_EXCLUDE")
    parser.add_argument("--against", metavar="REVISION", help="also measure that git revision of server.py")
    arguments = parser.parse_args()
    if len(arguments.pairs) % 2:
        parser.error("each folder needs its file of questions, or -")
    if arguments.speed and Path("-") in arguments.pairs:
        parser.error("--speed needs questions to time")
    return arguments


def read_questions(file):
    lines = [] if file == Path("-") else file.read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines if line.strip()]


def print_scores(title, scores):
    figures = [f"{measure} {mean(values):.3f} ({len(values)})" for measure, values in scores.items() if values]
    print(f"{title}: {', '.join(figures)}", flush=True)


async def report_quality(name, server, sets, arguments):
    together = defaultdict(list)
    for folder, questions in sets:
        with tempfile.TemporaryDirectory() as cache:
            async with serving(server, folder, cache) as client:
                scores = await score_questions(client, folder, questions, arguments.misses)
                if arguments.known:
                    scores |= await score_known_items(client, folder, arguments.misses)
        print_scores(f"{name}, {folder.name}", scores)
        for measure, values in scores.items():
            together[measure] += values
    print_scores(f"{name}, together", together)


async def main():
    arguments = parse_arguments()
    folders = [folder.resolve() for folder in arguments.pairs[::2]]
    sets = list(zip(folders, map(read_questions, arguments.pairs[1::2]), strict=True))
    with tempfile.TemporaryDirectory() as scratch:
        servers = {"server.py": SERVER}
        if arguments.against:
            source = subprocess.check_output(["git", "show", f"{arguments.against}:server.py"], cwd=SERVER.parent)
            servers[arguments.against] = Path(scratch, "server.py")
            servers[arguments.against].write_bytes(source)
        if arguments.speed:
            for folder, questions in sets:
                await report_speed(servers, folder, [question["query"] for question in questions], arguments.exclude)
        elif arguments.first:
            for (name, server), (folder, questions) in product(servers.items(), sets):
                scores = await score_first_questions(server, folder, questions[: arguments.first])
                print_scores(f"{name}, {folder.name}", scores)
        else:
            for name, server in servers.items():
                await report_quality(name, server, sets, arguments)


if __name__ == "__main__":
    asyncio.run(main())
