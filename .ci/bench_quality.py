"""Scores a server's hits: on labelled questions, and on items drawn from the folder itself."""

import asyncio
import json
import random
import re
import sys
import tempfile
from collections import defaultdict
from itertools import pairwise

from bench_client import documents_in, search, serving

SAMPLE = 100  # known items of each kind, from each folder
SEED = 1


def print_miss(query, wanted, hits):
    print(f"miss: {query}\n  wanted: {wanted}")
    for hit in hits:
        print(f"  {hit['path']}:{hit['line']}: {hit['text'][:100]}")


def rank_of(hits, gold):
    paths = {answer["path"] for answer in gold}
    return next((rank for rank, hit in enumerate(hits, 1) if hit["path"] in paths), 0)


def is_near(hit, answer):
    first, last = answer.get("lines", (1, sys.maxsize))
    return hit["path"] == answer["path"] and first - 5 <= hit["line"] <= last + 5


def is_shown_whole(answer, hits, folder):
    """Whether the hits show four fifths of the span's lines with words, headings and fences aside."""
    first, last = answer["lines"]
    lines = (folder / answer["path"]).read_text(encoding="utf-8", errors="replace").split("\n")
    span = enumerate(lines[first - 1 : last], first)
    wanted = {number for number, line in span if re.match(r"(?!#+ |\s*(```|~~~)).*\w", line)}
    shown = set()
    for hit in hits:
        if hit["path"] == answer["path"]:
            shown |= {hit["line"], *(int(line.partition(":")[0]) for line in hit["context"])}
    return bool(shown) and len(wanted & shown) >= 0.8 * len(wanted)


def is_named(answer, note):
    return bool(re.search(rf"(?:Next best:|;) {re.escape(answer['path'])}:\d", note))


async def score_questions(client, folder, questions, show_misses):
    """For each measure, its value on each question that it applies to."""
    scores = defaultdict(list)
    for question in questions:
        gold = question["gold"]
        reply = await search(client, question["query"])
        hits = reply["result"]
        rank = rank_of(hits, gold)
        near = any(is_near(hit, answer) for hit in hits for answer in gold)
        scores["hit@1"].append(rank == 1)
        scores["hit@5"].append(rank > 0)
        scores["MRR@5"].append(1 / rank if rank else 0)
        scores["named"].append(rank > 0 or any(is_named(answer, reply["note"]) for answer in gold))
        scores["characters"].append(len(json.dumps(reply, ensure_ascii=False)))
        spans = [answer for answer in gold if "lines" in answer]
        if spans:
            scores["line@5"].append(near)
            scores["whole answer"].append(any(is_shown_whole(answer, hits, folder) for answer in spans))
        if "reworded" in question:
            reworded = (await search(client, question["reworded"]))["result"]
            scores["hit@5 before rewording"].append(rank > 0)
            scores["hit@5 reworded"].append(rank_of(reworded, gold) > 0)
        if show_misses and not near:
            print_miss(question["query"], gold, hits)
    return scores


async def score_first_questions(server, folder, questions):
    """Each question goes to a new server with no index, whose first reply counts, complete or not."""
    found = []
    for question in questions:
        with tempfile.TemporaryDirectory() as cache:
            async with serving(server, folder, cache) as client:
                await asyncio.sleep(1)  # so that the build is under way, as it is when a person asks
                reply = await client.call_tool("search_docs", {"query": question["query"]})
        found.append(rank_of(reply.structured_content["result"], question["gold"]) > 0)
    return {"hit@5 with no index yet": found}


def prose_of(text):
    """The lines, with front matter and fenced code made blank."""
    skipped = r"(?ms)\A---\n.*?^---$|^[ >]*(`{3,}).*?^[ >]*\1"
    return re.sub(skipped, lambda block: "\n" * block[0].count("\n"), text).split("\n")


def letters(text):
    return re.sub(r"[\W_]", "", text.casefold())


def known_items(folder):
    """For each kind, queries with the places that answer them. A line of 0 stands for any line."""
    names, headings, camels, quotes = (defaultdict(list) for _ in range(4))
    for file in documents_in(folder):
        path = file.relative_to(folder).as_posix()
        text = file.read_text(encoding="utf-8", errors="replace")
        lines = prose_of(text)
        names[letters(file.stem)].append((file.stem, path, 0))
        for number, line in enumerate(lines, 1):
            if heading := re.fullmatch(r"#+ ([\w ,'`-]+)(?:<a name=.*)?", line):
                headings[letters(heading[1])].append((heading[1].replace("`", ""), path, number))
        for camel in sorted(set(re.findall(r"\b[a-z]{2,}(?:[A-Z][a-z]+){1,4}\b", text))):
            camels[re.sub("(?=[A-Z])", " ", camel).lower()].append((path, 0))
        for number, (line, following) in enumerate(pairwise(lines), 1):
            words = line.split()[-4:] + following.split()[:4]
            if len(words) == 8 and line[0].isalpha() and following[0].isalpha() and '"' not in "".join(words):
                quotes[f'"{" ".join(words)}"'].append((path, number))

    def unique(items):
        return {query: [(path, line)] for (query, path, line), *others in items.values() if not others}

    headings = {key: places for key, places in headings.items() if key and key not in names}
    return {"name first": unique(names), "heading first": unique(headings), "camelCase": camels, "wrap": quotes}


async def score_known_items(client, folder, show_misses):
    scores = defaultdict(list)
    for kind, items in known_items(folder).items():
        for query in random.Random(SEED).sample(sorted(items), min(SAMPLE, len(items))):
            hits = (await search(client, query, limit=50 if kind == "wrap" else 5))["result"]
            counted = hits[:1] if kind.endswith("first") else hits
            found = any(
                hit["path"] == path and (not line or 0 <= hit["line"] - line <= 5)
                for hit in counted
                for path, line in items[query]
            )
            scores[kind].append(found)
            if kind == "camelCase" and len(hits) == 5:
                shown = {(hit["text"], *(line.partition(" ")[2] for line in hit["context"])) for hit in hits}
                scores["distinct of five"].append(len(shown))
            if show_misses and not found:
                print_miss(query, items[query][:3], counted)
    return scores
