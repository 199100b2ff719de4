# The gateway's second tier: a sidecar whose service is `spanbrake serve`.
#
#   Kafka -> this Collector -> spanbrake serve -> this Collector -> metrics, Langfuse, APM
#
#   otelcol-contrib --config sidecar.yaml --config langfuse.yaml --config apm/honeycomb.yaml \
#                   --config gateway/worker.yaml
#
# Needs KAFKA_BROKER. WORKER_NAME must differ between workers and outlast a restart.

receivers:
  kafka:
    brokers: ["${env:KAFKA_BROKER}"]
    tls:
      insecure: ${env:KAFKA_PLAINTEXT:-false}
    traces:
      topics: [spanbrake.spans]
    group_id: spanbrake-spans
    # A worker that is back within the timeout keeps its partitions, so that no run is split.
    group_instance_id: ${env:WORKER_NAME}
    session_timeout: 60s
    initial_offset: earliest
    # An offset moves only when serve has the spans on disk.
    message_marking:
      after: true
      on_permanent_error: true # or one unreadable message would stop its partition
    error_backoff:
      enabled: true
      initial_interval: 1s
      max_interval: 10s
      multiplier: 2
      max_elapsed_time: 0s
    # Messages in flight share a request to serve, which puts their spans back in order.
    partition_processing:
      independent: true
      max_in_flight:
        records: 256
        bytes: 4000000
  kafka/metrics:
    brokers: ["${env:KAFKA_BROKER}"]
    tls:
      insecure: ${env:KAFKA_PLAINTEXT:-false}
    metrics:
      topics: [spanbrake.metrics]
    group_id: spanbrake-metrics
    initial_offset: earliest
    message_marking:
      after: true
      on_permanent_error: true
    error_backoff:
      enabled: true
      initial_interval: 1s
      max_interval: 10s
      multiplier: 2
      max_elapsed_time: 0s

connectors:
  # Delta sums over every span, before any sampling. The names differ from those of the metrics
  # that a Python service reports for itself, so that nothing is counted twice.
  signal_to_metrics:
    spans:
      - name: spanbrake.gateway.cost
        description: The cost of model calls
        unit: "{USD}"
        conditions:
          - span.attributes["gen_ai.usage.cost"] != nil
        include_resource_attributes: &resource
          - key: service.name
            optional: true
          - key: deployment.environment.name
            optional: true
        attributes:
          - key: gen_ai.request.model
            optional: true
          - &agent
            key: gen_ai.agent.name
            optional: true
        sum:
          value: Double(span.attributes["gen_ai.usage.cost"])
          monotonic: true
      - name: spanbrake.gateway.loop.steps
        description: Steps that were marked as part of a loop
        unit: "{step}"
        conditions:
          - span.attributes["spanbrake.loop.action"] != nil and span.attributes["spanbrake.run.outcome"] == nil
        include_resource_attributes: *resource
        attributes:
          - key: spanbrake.loop.kind
          - key: spanbrake.loop.action
          - *agent
        sum:
          value: "1"
          monotonic: true
      - name: spanbrake.gateway.runs
        description: Finished runs
        unit: "{run}"
        conditions:
          - span.attributes["spanbrake.root"] == true
        include_resource_attributes: *resource
        attributes:
          - key: spanbrake.run.outcome
            optional: true
          - key: spanbrake.loop.action
            optional: true
          - *agent
        sum:
          value: "1"
          monotonic: true

exporters:
  otlp_http/serve:
    endpoint: ${env:SERVE_ENDPOINT:-http://127.0.0.1:4319}
    compression: none
    timeout: 60s
    retry_on_failure:
      initial_interval: 500ms
      max_interval: 2s
      max_elapsed_time: 0s
    sending_queue: # in memory: Kafka is the durable one
      wait_for_result: true
      block_on_overflow: true
      queue_size: 10000
      num_consumers: 1 # a request that is pushed back must not be overtaken
      batch:
        sizer: bytes
        flush_timeout: 50ms
        min_size: 1000000
        max_size: 4000000

service:
  pipelines:
    traces/to_serve:
      receivers: [kafka]
      processors: [memory_limiter]
      exporters: [otlp_http/serve]
    traces/count:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [signal_to_metrics]
    metrics:
      receivers: [otlp, kafka/metrics, signal_to_metrics]
