// The agent of services.py on the Vercel AI SDK. Arguments: the integration's class, and "stream".
// It prints its spans as OTLP JSON.
import { createAnthropic } from "@ai-sdk/anthropic";
import * as otel from "@ai-sdk/otel";
import { JsonTraceSerializer } from "@opentelemetry/otlp-transformer";
import { InMemorySpanExporter, NodeTracerProvider, SimpleSpanProcessor } from "@opentelemetry/sdk-trace-node";
import { generateText, registerTelemetry, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [integration, stream] = process.argv.slice(2);
const exporter = new InMemorySpanExporter();
const provider = new NodeTracerProvider({ spanProcessors: [new SimpleSpanProcessor(exporter)] });
provider.register();
registerTelemetry(new otel[integration]());

const inputSchema = z.object({ query: z.string() });
const fail = async ({ query }) => {
  throw new Error(`no answer for ${query}`);
};
const request = {
  model: createAnthropic({ baseURL: process.env.MODEL_URL, apiKey: "dummy" })(process.env.MODEL),
  prompt: process.env.PROMPT,
  stopWhen: stepCountIs(20),
  telemetry: { functionId: "finder" },
  tools: {
    search: tool({ inputSchema, execute: async ({ query }) => `Nothing about ${query}` }),
    fetch: tool({ inputSchema, execute: fail }),
  },
};
await (stream ? streamText(request).consumeStream() : generateText(request));
await provider.forceFlush();
process.stdout.write(JsonTraceSerializer.serializeRequest(exporter.getFinishedSpans()));
