# A Collector beside one service: OTLP in on loopback, the whole tree out to an APM with no content.
# For otelcol-contrib 0.165.0. Later --config files are merged over this one:
#
#   otelcol-contrib --config sidecar.yaml --config langfuse.yaml --config apm/honeycomb.yaml
#
# With no file from apm/, APM_ENDPOINT names any OTLP/HTTP backend.

extensions:
  health_check:
    endpoint: ${env:COLLECTOR_HEALTH_ENDPOINT:-127.0.0.1:13133}
  file_storage:
    directory: ${env:COLLECTOR_QUEUE_DIR:-/var/lib/otelcol/queue}
    create_directory: true
    directory_permissions: "0700"
    fsync: true
    compaction:
      directory: ${env:COLLECTOR_QUEUE_DIR:-/var/lib/otelcol/queue}
      on_rebound: true
      cleanup_on_start: true

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:COLLECTOR_GRPC_ENDPOINT:-127.0.0.1:4317}
        max_recv_msg_size_mib: 20 # as for HTTP
      http:
        endpoint: ${env:COLLECTOR_HTTP_ENDPOINT:-127.0.0.1:4318}

processors:
  memory_limiter:
    check_interval: 1s
    limit_percentage: 80
    spike_limit_percentage: 20

  # An agent's span keeps only the attributes that are listed, so content under a new name stays out
  # too. The service's other spans keep all but those of AI libraries and the text of errors.
  # Keep each pattern anchored as a whole: a list of anchored ones takes ten times as long.
  transform/remove_content:
    error_mode: propagate # a span that could not be cleaned is not sent
    trace_statements:
      - statements:
          - >-
            set(span.cache["agent"], true) where
            Coalesce([span.attributes["gen_ai.operation.name"], span.attributes["spanbrake.run.id"],
            span.attributes["spanbrake.kind"], span.attributes["spanbrake.failure.type"],
            span.attributes["gen_ai.provider.name"], span.attributes["gen_ai.system"],
            span.attributes["gen_ai.request.model"], span.attributes["gen_ai.tool.name"],
            span.attributes["openinference.span.kind"], span.attributes["traceloop.span.kind"],
            span.attributes["llm.request.type"], span.attributes["ai.operationId"],
            span.attributes["langfuse.observation.type"]]) != nil
            or IsMatch(scope.name,
            "^(openinference[.]|langfuse-sdk|pydantic-ai|llamaindex|crewai|langsmith|com[.]anthropic[.]claude_code)")
          - "keep_matching_keys(span.attributes, \"^(\
            spanbrake[.].*|error[.]type|session[.]id|user[.]id|deployment[.]environment([.]name)?\
            |server[.](address|port)|http[.](request[.](method|resend_count)|response[.]status_code)\
            |gen_ai[.](operation[.]name|provider[.]name|system|conversation[.]id|output[.]type\
            |workflow[.]name|agent[.](name|id|version)|tool[.](name|type|call[.]id)\
            |request[.](model|max_tokens|stream|temperature|top_[pk]|seed)\
            |response[.](id|model|finish_reasons|time_to_first_chunk)|(aggregated_)?usage[.].*)\
            |anthropic[.](usage[.].*|request[.]id|message[.]stop_reason|response[.]service_tier)\
            |llm[.](model_name|provider|system|request[.]type|(token_count|usage|cost)[.].*)\
            |ai[.](operationId|(model|usage)[.].*|toolCall[.](name|id)|response[.](id|model|finishReason))\
            |openinference[.]span[.]kind|tool[._]name|traceloop[.](span[.]kind|(entity|workflow)[.]name)\
            )$\") where span.cache[\"agent\"] == true"
          - "delete_matching_keys(span.attributes, \"^(\
            (gen_ai|anthropic|llm|ai|traceloop|langfuse|langsmith|logfire|pydantic_ai|mlflow|mcp|tool\
            |gcp[.]vertex[.]agent|input|output|retrieval|embedding|reranker|exception)[.]\
            |(error[.](message|msg|stack)|all_messages_events|final_result|model_request_parameters\
            |(request|response)_data|tool_(arguments|parameters|response|input)|user_prompt\
            |new_context|full_command)([.]|$)\
            )\") where span.cache[\"agent\"] != true"
          - delete_matching_keys(span.attributes, "^spanbrake[.](content|failure[.](message|input|context))([.]|$)")
          - set(span.status.message, "")
      - statements:
          - keep_keys(spanevent.attributes, ["exception.type", "exception.escaped"])

  # A span that is larger than a batch would be dropped. Each file in apm/ sets its vendor's limit.
  transform/apm_limits:
    trace_statements:
      - truncate_all(span.attributes, 65536)

connectors:
  forward:

exporters:
  # The queue's files are named after the exporter: renaming it leaves them behind.
  otlp_http/apm:
    endpoint: ${env:APM_ENDPOINT}
    retry_on_failure:
      max_elapsed_time: 0s # for as long as the outage lasts
    sending_queue:
      storage: file_storage
      sizer: bytes
      queue_size: ${env:COLLECTOR_QUEUE_BYTES:-268435456}
      batch:
        sizer: bytes
        min_size: 500000
        max_size: 3000000

service:
  extensions: [health_check, file_storage]
  pipelines:
    traces/in:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [forward]
    traces/apm:
      receivers: [forward]
      processors: [transform/remove_content, transform/apm_limits]
      exporters: [otlp_http/apm]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/apm]
