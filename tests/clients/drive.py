"""Makes a list of calls through the official Python SDK, of either era.

It reads {"server": ..., "calls": [[verb, arguments], ...]}, and prints what it was told. An argument such as
"$job_id" stands for the last result's field of that name.
"""

import asyncio
import contextlib
import json
import sys

import mcp
from mcp.client.stdio import stdio_client


def transport(server):
    if "url" not in server:
        return stdio_client(mcp.StdioServerParameters(**server))
    from mcp.client.streamable_http import create_mcp_http_client, streamable_http_client

    http = create_mcp_http_client(headers={"Authorization": f"Bearer {server['token']}"})
    return streamable_http_client(server["url"], http_client=http)


@contextlib.asynccontextmanager
async def connect(server, discover):
    if discover:
        async with mcp.Client(transport(server)) as client:
            yield client, client.protocol_version
    else:
        async with transport(server) as streams, mcp.ClientSession(*streams[:2]) as client:
            yield client, (await client.initialize()).model_dump(by_alias=True)["protocolVersion"]


async def main(server, calls):
    known, replies, progress = {}, [], []

    async def note(_progress, _total, message):
        progress.append(message)

    async with connect(server, "--discover" in sys.argv) as (client, version):
        tools = [tool.name for tool in (await client.list_tools()).tools]
        for verb, written in calls:
            filled = {key: known[value[1:]] if str(value).startswith("$") else value for key, value in written.items()}
            reply = await client.call_tool(verb, filled, progress_callback=note)
            replies.append(reply.model_dump(by_alias=True))
            known.update(replies[-1]["structuredContent"] or {})
    print(json.dumps({"version": version, "tools": tools, "replies": replies, "progress": progress}))


asyncio.run(main(**json.load(sys.stdin)))
