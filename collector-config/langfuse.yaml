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
      - span.attributes["gen_ai.operation.name"] == nil
  transform/langfuse:
    trace_statements:
      - truncate_all(span.attributes, 1000000)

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
