// An agent that repeats one search, traced with the OpenTelemetry JS SDK and nothing of ours.
import { ROOT_CONTEXT, trace } from "@opentelemetry/api";
import { OTLPTraceExporter } from "@opentelemetry/exporter-trace-otlp-http";
import { BasicTracerProvider, BatchSpanProcessor } from "@opentelemetry/sdk-trace-base";

const exporter = new OTLPTraceExporter();
const provider = new BasicTracerProvider({
  spanProcessors: [new BatchSpanProcessor(exporter, { maxExportBatchSize: 5 })],
});
const tracer = provider.getTracer("node-agent");

const agent = tracer.startSpan("invoke_agent concierge", {
  attributes: { "gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "concierge" },
});

async function step(name, attributes) {
  const span = tracer.startSpan(name, { attributes }, trace.setSpan(ROOT_CONTEXT, agent));
  await new Promise((resolve) => setTimeout(resolve, 5));
  span.end();
}

for (let turn = 0; turn < 8; turn++) {
  await step("chat claude-sonnet-4-5", {
    "gen_ai.operation.name": "chat",
    "gen_ai.provider.name": "anthropic",
    "gen_ai.request.model": "claude-sonnet-4-5",
    "gen_ai.usage.input_tokens": 1000,
    "gen_ai.usage.output_tokens": 100,
  });
  await step("execute_tool search", {
    "gen_ai.operation.name": "execute_tool",
    "gen_ai.tool.name": "search",
    "gen_ai.tool.call.arguments": JSON.stringify({ query: "opening hours" }),
    "gen_ai.tool.call.result": "nothing found",
  });
}
agent.end();
await provider.shutdown();
