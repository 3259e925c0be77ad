// Usage: node vercel_agent.mjs INSTRUCTIONS TASK
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, tool } from "ai";
import { z } from "zod";

const [system, prompt] = process.argv.slice(2);
const multiply = tool({
  description: "Multiplies two numbers.",
  inputSchema: z.object({ a: z.number(), b: z.number() }),
  execute: ({ a, b }) => `product=${a * b}`,
});
const { text } = await generateText({
  model: openai("local"),
  system,
  prompt,
  tools: { multiply },
  stopWhen: stepCountIs(3),
  telemetry: { isEnabled: false },
});
console.log(text);
