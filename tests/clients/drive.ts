// Makes a list of calls through the official TypeScript SDK. See drive.py, which does the same in Python.

import { readFileSync } from "node:fs";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

type Fields = Record<string, unknown>;
type Server = { command: string; args: string[]; env: Record<string, string> } | { url: string; token: string };

const { server, calls }: { server: Server; calls: [string, Fields][] } = JSON.parse(readFileSync(0, "utf8"));
const client = new Client({ name: "tests", version: "1" });
await client.connect(
  "url" in server
    ? new StreamableHTTPClientTransport(new URL(server.url), {
        requestInit: { headers: { Authorization: `Bearer ${server.token}` } },
      })
    : new StdioClientTransport(server),
);

// Having listed the tools, the SDK checks each result against its schema.
const tools = (await client.listTools()).tools.map((tool) => tool.name);
const known: Fields = {};
const replies: unknown[] = [];
const progress: string[] = [];
for (const [name, written] of calls) {
  const fill = (value: unknown) => (typeof value === "string" && value.startsWith("$") ? known[value.slice(1)] : value);
  const filled = Object.fromEntries(Object.entries(written).map(([key, value]) => [key, fill(value)]));
  const reply = await client.callTool({ name, arguments: filled }, undefined, {
    onprogress: (news) => progress.push(news.message ?? ""),
  });
  Object.assign(known, reply.structuredContent);
  replies.push(reply);
}
console.log(JSON.stringify({ tools, replies, progress }));
await client.close();
