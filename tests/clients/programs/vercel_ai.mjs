// The Vercel AI SDK, with one tool. A stored turn is its default: it replays the history as references to stored items.
import { appendFileSync } from "node:fs";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const job = JSON.parse(process.argv[2]);
const provider = { name: "unstall", baseURL: job.url, apiKey: process.env.OPENAI_API_KEY, includeUsage: true };
const record = tool({
  inputSchema: z.object({ line: z.string() }),
  execute: async ({ line }) => {
    appendFileSync(job.runs, `${line}\n`);
    return "Recorded.";
  },
});
const messages = [];
const models = {
  chat: createOpenAICompatible(provider),
  responses: createOpenAI(provider).responses,
  messages: createAnthropic(provider),
};
const request = {
  model: models[job.api](job.model),
  providerOptions: job.stored ? {} : { openai: { store: false } },
  tools: { record },
  stopWhen: stepCountIs(5),
  messages,
};

async function streamed() {
  const result = streamText(request);
  for await (const part of result.fullStream) if (part.type === "error") throw part.error;
  return result;
}

for (const prompt of job.prompts) {
  messages.push({ role: "user", content: prompt });
  try {
    const result = await (job.stream ? streamed() : generateText(request));
    messages.push(...(await result.responseMessages));
    console.log(JSON.stringify({ text: await result.text }));
  } catch (error) {
    console.log(JSON.stringify({ error: error.message ?? JSON.stringify(error) }));
  }
}
