// Anthropic's Node SDK, with its stream helper and one tool. It sends back every block as it got it.
import assert from "node:assert";
import { appendFileSync } from "node:fs";
import Anthropic from "@anthropic-ai/sdk";

const job = JSON.parse(process.argv[2]);
const client = new Anthropic({ baseURL: job.url.replace(/\/v1$/, "") });
const messages = [];
const request = { model: job.model, max_tokens: 1000, tools: [{ name: "record", input_schema: { type: "object" } }], messages };

async function turn() {
  let streamed = "";
  const { content } = job.stream
    ? await client.messages.stream(request).on("text", (delta) => (streamed += delta)).finalMessage()
    : await client.messages.create(request);
  const text = content.map((block) => block.text ?? "").join("");
  if (job.stream) assert.equal(streamed, text);
  messages.push({ role: "assistant", content });
  const calls = content.filter((block) => block.type === "tool_use");
  if (!calls.length) return text;
  for (const call of calls) appendFileSync(job.runs, `${call.input.line}\n`);
  messages.push({ role: "user", content: calls.map((call) => ({ type: "tool_result", tool_use_id: call.id })) });
  return turn();
}

for (const prompt of job.prompts) {
  messages.push({ role: "user", content: prompt });
  try {
    console.log(JSON.stringify({ text: await turn() }));
  } catch (error) {
    console.log(JSON.stringify({ error: String(error) }));
  }
}
