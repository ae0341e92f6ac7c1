// Chats through the official AG-UI client, which checks each event and their order. Each line of input is a turn, and
// each line of output is what came of it.

import { createInterface } from "node:readline";
import { HttpAgent, type RunAgentParameters } from "@ag-ui/client";

const [url = "", token = ""] = process.argv.slice(2);
const agent = new HttpAgent({ url, headers: { Authorization: `Bearer ${token}` } });
for await (const line of createInterface({ input: process.stdin })) {
  const { say, ...parameters }: { say?: string } & RunAgentParameters = JSON.parse(line);
  if (say) agent.addMessage({ id: `user-${agent.messages.length}`, role: "user", content: say });
  const events: unknown[] = [];
  const refusal = await agent
    .runAgent(parameters, { onEvent: ({ event }) => void events.push(event) })
    .then(() => null, String);
  console.log(JSON.stringify({ events, messages: agent.messages, refusal }));
}
