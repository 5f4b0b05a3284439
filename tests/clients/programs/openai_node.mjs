// openai-node, with its stream helpers: they check more of a stream than plain iteration does.
import assert from "node:assert";
import OpenAI from "openai";
import { makeParseableResponseFormat, makeParseableTextFormat } from "openai/lib/parser";

const job = JSON.parse(process.argv[2]);
const client = new OpenAI({ baseURL: job.url });
const shape = {
  name: "answer",
  strict: true,
  schema: { type: "object", properties: { answer: { type: "string" } }, required: ["answer"], additionalProperties: false },
};
let history = [];
let previous;

async function chat() {
  const request = { model: job.model, messages: history };
  if (job.structured) {
    request.response_format = makeParseableResponseFormat({ type: "json_schema", json_schema: shape }, JSON.parse);
  }
  if (job.stream) request.stream_options = { include_usage: true };
  let text = "";
  const completion = job.stream
    ? await client.chat.completions.stream(request).on("content", (delta) => (text += delta)).finalChatCompletion()
    : await client.chat.completions.create(request);
  const { role, content, parsed } = completion.choices[0].message;
  if (job.stream) assert.equal(content ?? "", text);
  history.push({ role, content: content ?? "" });
  return job.structured ? parsed.answer : (content ?? "");
}

async function responses() {
  const request = { model: job.model, input: history, ...(job.stored ? { previous_response_id: previous } : { store: false }) };
  if (job.structured) request.text = { format: makeParseableTextFormat({ type: "json_schema", ...shape }, JSON.parse) };
  let text = "";
  const response = job.stream
    ? await client.responses.stream(request).on("response.output_text.delta", ({ delta }) => (text += delta)).finalResponse()
    : await client.responses.create(request);
  if (job.stream) assert.equal(response.output_text, text);
  history = job.stored ? [] : [...history, ...response.output];
  previous = response.id;
  return job.structured ? response.output_parsed.answer : response.output_text;
}

for (const prompt of job.prompts) {
  history.push({ role: "user", content: prompt });
  try {
    console.log(JSON.stringify({ text: await (job.api === "chat" ? chat() : responses()) }));
  } catch (error) {
    console.log(JSON.stringify({ error: String(error) }));
  }
}
