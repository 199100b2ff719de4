# Adds Langfuse to sidecar.yaml. It gets the agent spans, with whatever content they carry, and
# nothing else. Needs LANGFUSE_PUBLIC_KEY and LANGFUSE_SECRET_KEY; LANGFUSE_BASE_URL is optional.

extensions:
  basicauth/langfuse:
    client_auth:
      username: ${env:LANGFUSE_PUBLIC_KEY}
      password: ${env:LANGFUSE_SECRET_KEY}

processors:
  filter/agent_spans:
    trace_conditions:
      - >-
        Coalesce([span.attributes["gen_ai.operation.name"], span.attributes["spanbrake.run.id"],
        span.attributes["spanbrake.kind"], span.attributes["spanbrake.failure.type"],
        span.attributes["gen_ai.provider.name"], span.attributes["gen_ai.system"],
        span.attributes["gen_ai.request.model"], span.attributes["gen_ai.tool.name"],
        span.attributes["openinference.span.kind"], span.attributes["traceloop.span.kind"],
        span.attributes["llm.request.type"], span.attributes["ai.operationId"],
        span.attributes["langfuse.observation.type"]]) == nil
        and not IsMatch(scope.name,
        "^(openinference[.]|langfuse-sdk|pydantic-ai|llamaindex|crewai|langsmith|com[.]anthropic[.]claude_code)")

  # The same mapping as the Python exporter's: tests/fixtures/langfuse_mapping.json tests both.
  # New attributes gather in span.cache["new"], and give way to any that the application set.
  transform/langfuse:
    error_mode: silent # a value of the wrong type skips its statement, not the span
    trace_statements:
      - set(span.cache["new"], {})
      - set(span.cache["operation"], span.attributes["gen_ai.operation.name"])
      - set(span.parent_span_id, SpanID(0x0000000000000000)) where span.attributes["spanbrake.root"] == true

      # The type.
      - set(span.cache["type"], "generation") where span.cache["operation"] == "chat" or span.cache["operation"] == "text_completion" or span.cache["operation"] == "generate_content"
      - set(span.cache["type"], "embedding") where span.cache["operation"] == "embeddings"
      - set(span.cache["type"], "tool") where span.cache["operation"] == "execute_tool"
      - set(span.cache["type"], "retriever") where span.cache["operation"] == "retrieval"
      - set(span.cache["type"], "agent") where span.cache["operation"] == "invoke_agent"
      - set(span.cache["type"], "chain") where span.cache["operation"] == "invoke_workflow"
      - set(span.cache["type"], "span") where span.attributes["spanbrake.kind"] != nil
      - set(span.cache["type"], "event") where span.attributes["spanbrake.kind"] == "event"
      - set(span.cache["type"], "span") where span.attributes["spanbrake.duplicate"] == true
      - set(span.cache["new"]["langfuse.observation.type"], span.cache["type"]) where span.cache["type"] != nil

      # The trace, which Langfuse reads from each span.
      - set(span.cache["name"], Coalesce([span.attributes["gen_ai.agent.name"], span.name])) where span.parent_span_id == SpanID(0x0000000000000000)
      - set(span.cache["name"], span.attributes["spanbrake.run.name"]) where span.attributes["spanbrake.run.name"] != nil
      - set(span.cache["new"]["langfuse.trace.name"], span.cache["name"]) where span.cache["name"] != nil
      - set(span.cache["new"]["session.id"], span.attributes["gen_ai.conversation.id"]) where span.attributes["gen_ai.conversation.id"] != nil
      - set(span.cache["new"]["langfuse.version"], span.attributes["gen_ai.agent.version"]) where span.attributes["gen_ai.agent.version"] != nil
      - set(span.cache["new"]["langfuse.release"], resource.attributes["service.version"]) where resource.attributes["service.version"] != nil
      - set(span.cache["place"], Coalesce([span.attributes["deployment.environment.name"], resource.attributes["deployment.environment.name"], resource.attributes["deployment.environment"], ""]))
      - set(span.cache["place"], ToLowerCase(span.cache["place"])) where span.cache["place"] != ""
      - replace_pattern(span.cache["place"], "[^a-z0-9_-]+", "-")
      - replace_pattern(span.cache["place"], "^(langfuse-?)+", "")
      - set(span.cache["place"], Substring(span.cache["place"], 0, 40)) where Len(span.cache["place"]) > 40
      - set(span.cache["new"]["langfuse.environment"], Trim(span.cache["place"], "-")) where span.cache["place"] != ""

      # Input and output move, so that content is not sent twice.
      - set(span.cache["both"], true) where span.attributes["gen_ai.system_instructions"] != nil and IsMatch(span.attributes["gen_ai.system_instructions"], "^\\[[{\\]]") and IsMatch(span.attributes["gen_ai.input.messages"], "^\\[[{\\]]")
      - set(span.cache["rest"], Concat([",", TrimPrefix(span.attributes["gen_ai.input.messages"], "[")], "")) where span.cache["both"] == true
      - set(span.cache["rest"], "]") where span.cache["rest"] == ",]"
      - set(span.attributes["gen_ai.input.messages"], Concat(["[{\"role\":\"system\",\"parts\":", span.attributes["gen_ai.system_instructions"], "}", span.cache["rest"]], "")) where span.cache["both"] == true
      - delete_key(span.attributes, "gen_ai.system_instructions") where span.cache["both"] == true
      - set(span.cache["input"], "spanbrake.failure.input") where span.attributes["spanbrake.failure.input"] != nil and span.attributes["spanbrake.run.id"] != nil
      - set(span.cache["input"], "gen_ai.tool.call.arguments") where span.attributes["gen_ai.tool.call.arguments"] != nil
      - set(span.cache["input"], "gen_ai.input.messages") where span.attributes["gen_ai.input.messages"] != nil
      - set(span.cache["new"]["langfuse.observation.input"], span.attributes[span.cache["input"]]) where span.cache["input"] != nil
      - delete_key(span.attributes, span.cache["input"]) where span.cache["input"] != nil
      - set(span.cache["output"], "anthropic.tool_result.content") where span.attributes["anthropic.tool_result.content"] != nil
      - set(span.cache["output"], "gen_ai.tool.call.result") where span.attributes["gen_ai.tool.call.result"] != nil
      - set(span.cache["output"], "gen_ai.output.messages") where span.attributes["gen_ai.output.messages"] != nil
      - set(span.cache["new"]["langfuse.observation.output"], span.attributes[span.cache["output"]]) where span.cache["output"] != nil
      - delete_key(span.attributes, span.cache["output"]) where span.cache["output"] != nil

      # Usage, in buckets that do not overlap. Langfuse would add an agent's to its children's.
      - delete_matching_keys(span.attributes, "^(gen_ai[.]usage|llm[.]token_count|llm[.]cost)[.]") where span.cache["type"] == "agent" or span.cache["type"] == "chain" or span.attributes["spanbrake.duplicate"] == true
      - set(span.cache["used"], true) where span.cache["type"] != "tool" and (span.attributes["gen_ai.usage.input_tokens"] != nil or span.attributes["gen_ai.usage.output_tokens"] != nil)
      - set(span.cache["fresh"], Int(Coalesce([span.attributes["gen_ai.usage.input_tokens"], 0]))) where span.cache["used"] == true
      - set(span.cache["read"], Int(Coalesce([span.attributes["gen_ai.usage.cache_read.input_tokens"], 0]))) where span.cache["used"] == true
      - set(span.cache["written"], Int(Coalesce([span.attributes["gen_ai.usage.cache_write.input_tokens"], span.attributes["gen_ai.usage.cache_creation.input_tokens"], 0]))) where span.cache["used"] == true
      - set(span.cache["hour"], Int(Coalesce([span.attributes["anthropic.usage.cache_creation.ephemeral_1h_input_tokens"], 0]))) where span.cache["used"] == true
      - set(span.cache["hour"], span.cache["written"]) where span.cache["hour"] > span.cache["written"]
      - set(span.cache["fresh"], span.cache["fresh"] - span.cache["read"] - span.cache["written"]) where span.cache["used"] == true and span.cache["fresh"] >= span.cache["read"] + span.cache["written"]
      - set(span.cache["usage"]["input"], span.cache["fresh"]) where span.cache["used"] == true
      - set(span.cache["usage"]["output"], Int(Coalesce([span.attributes["gen_ai.usage.output_tokens"], 0]))) where span.cache["used"] == true
      - set(span.cache["usage"]["input_cached_tokens"], span.cache["read"]) where span.cache["read"] > 0
      - set(span.cache["usage"]["input_cache_creation"], span.cache["written"] - span.cache["hour"]) where span.cache["written"] > span.cache["hour"]
      - set(span.cache["usage"]["input_cache_creation_1h"], span.cache["hour"]) where span.cache["hour"] > 0
      - set(span.cache["new"]["langfuse.observation.usage_details"], String(span.cache["usage"])) where span.cache["used"] == true

      # Cost, and the first chunk.
      - set(span.cache["cost"]["input"], span.attributes["spanbrake.cost.input"]) where span.attributes["spanbrake.cost.input"] != nil
      - set(span.cache["cost"]["input_cached_tokens"], span.attributes["spanbrake.cost.cache_read"]) where span.attributes["spanbrake.cost.cache_read"] != nil
      - set(span.cache["cost"]["input_cache_creation"], span.attributes["spanbrake.cost.cache_write"]) where span.attributes["spanbrake.cost.cache_write"] != nil
      - set(span.cache["cost"]["output"], span.attributes["spanbrake.cost.output"]) where span.attributes["spanbrake.cost.output"] != nil
      - set(span.cache["cost"]["server_tools"], span.attributes["spanbrake.cost.fees"]) where span.attributes["spanbrake.cost.fees"] != nil
      - set(span.cache["cost"]["total"], Double(span.attributes["gen_ai.usage.cost"])) where span.attributes["gen_ai.usage.cost"] != nil
      - set(span.cache["new"]["langfuse.observation.cost_details"], String(span.cache["cost"])) where span.attributes["gen_ai.usage.cost"] != nil and span.cache["type"] != "tool"
      - set(span.cache["new"]["langfuse.observation.completion_start_time"], FormatTime(Unix(0, span.start_time_unix_nano + Int(Double(span.attributes["gen_ai.response.time_to_first_chunk"]) * 1000000000.0)), "%Y-%m-%dT%H:%M:%S.%f%j")) where span.attributes["gen_ai.response.time_to_first_chunk"] > 0

      # The level, from the mildest cause to the gravest.
      - set(span.cache["outcome"], Coalesce([span.attributes["spanbrake.run.outcome"], span.attributes["spanbrake.outcome"], "completed"]))
      - set(span.cache["why"], span.cache["outcome"]) where span.cache["outcome"] != "completed"
      - 'set(span.cache["why"], Concat(["budget spent: ", span.attributes["spanbrake.budget.spent"]], "")) where span.attributes["spanbrake.budget.spent"] != nil'
      - 'set(span.cache["why"], Format("loop %v: %v, count %v", [span.attributes["spanbrake.loop.action"], Coalesce([span.attributes["spanbrake.loop.kind"], "repeat"]), Coalesce([span.attributes["spanbrake.loop.count"], 0])])) where span.attributes["spanbrake.loop.action"] != nil'
      - set(span.cache["new"]["langfuse.observation.level"], "WARNING") where span.cache["why"] != nil
      - set(span.cache["failed"], true) where span.status.code == STATUS_CODE_ERROR or span.attributes["spanbrake.failure.type"] != nil or IsMatch(span.cache["outcome"], "^(failed|loop|budget|turn_limit|policy|aborted|interrupted)$")
      - set(span.cache["new"]["langfuse.observation.level"], "ERROR") where span.cache["failed"] == true
      - set(span.cache["new"]["langfuse.observation.level"], "WARNING") where span.cache["failed"] == true and span.attributes["spanbrake.kind"] == "recovery"
      - set(span.cache["message"], span.status.message) where span.status.message != ""
      - set(span.cache["why"], Coalesce([span.attributes["spanbrake.failure.reason"], span.cache["message"], span.attributes["error.type"], span.attributes["spanbrake.run.outcome"], span.attributes["spanbrake.outcome"], ""])) where span.cache["failed"] == true
      - 'set(span.cache["why"], Concat([span.cache["why"], span.attributes["spanbrake.failure.message"]], ": ")) where span.cache["failed"] == true and span.attributes["spanbrake.failure.message"] != nil and span.attributes["spanbrake.failure.message"] != span.cache["why"]'
      - set(span.cache["new"]["langfuse.observation.status_message"], span.cache["why"]) where span.cache["why"] != nil and span.cache["why"] != ""

      - replace_all_patterns(span.attributes, "key", "^spanbrake[.]metadata[.]", "langfuse.trace.metadata.") where span.attributes["spanbrake.root"] == true
      - replace_all_patterns(span.attributes, "key", "^spanbrake[.]metadata[.]", "langfuse.observation.metadata.")
      - merge_maps(span.attributes, span.cache["new"], "insert")

      # A span that is larger than a batch would be dropped.
      - truncate_all(span.attributes, 1000000)
      - truncate_all(span.attributes, 10000) where Len(String(span.attributes)) > 4000000

exporters:
  otlp_http/langfuse:
    traces_endpoint: ${env:LANGFUSE_BASE_URL:-https://cloud.langfuse.com}/api/public/otel/v1/traces
    auth:
      authenticator: basicauth/langfuse
    headers:
      x-langfuse-ingestion-version: "4" # without it, data can lag by ten minutes
    retry_on_failure:
      max_elapsed_time: 0s
    sending_queue:
      storage: file_storage
      sizer: bytes
      queue_size: ${env:COLLECTOR_QUEUE_BYTES:-268435456}
      batch:
        sizer: bytes
        flush_timeout: 1s # Langfuse Cloud limits the requests in a minute
        min_size: 1000000
        max_size: 4500000 # and takes 5 MB in each

service:
  extensions: [health_check, file_storage, basicauth/langfuse]
  pipelines:
    traces/langfuse:
      receivers: [forward]
      processors: [filter/agent_spans, transform/langfuse]
      exporters: [otlp_http/langfuse]
