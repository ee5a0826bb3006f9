"""How the benchmark reaches a server and its folder."""

import os
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters

SERVER = Path(__file__).resolve().parent.parent / "server.py"


def serving(server, folder, cache, exclude=""):
    env = os.environ | {"DOCS_DIR": str(folder), "DOCS_CACHE": str(cache), "DOCS_EXCLUDE": exclude}
    return Client(StdioServerParameters(command=sys.executable, args=[str(server)], env=env))


async def search(client, query, **arguments):
    """The reply from a complete index."""
    while True:
        reply = await client.call_tool("search_docs", {"query": query, **arguments})
        if reply.is_error:
            sys.exit(reply.content[0].text)
        if "still indexing" not in reply.structured_content["note"]:
            return reply.structured_content


def documents_in(folder):
    paths = [path for path in folder.rglob("*") if path.suffix.lower() in (".md", ".markdown", ".mdx")]
    visible = [path for path in paths if "/." not in f"/{path.relative_to(folder).as_posix()}"]
    return sorted(path for path in visible if path.is_file())
