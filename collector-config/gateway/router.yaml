# The gateway's front tier. It takes OTLP from any number of machines and writes it to Kafka, keyed
# by trace id, so that one worker gets all of a run. Any number of routers may run side by side.
#
#   otelcol-contrib --config gateway/router.yaml
#
# Needs KAFKA_BROKER and GATEWAY_TOKEN, which senders give as "Authorization: Bearer <token>".
# Spans reach Kafka with their content, because the workers judge loops by it.

extensions:
  health_check:
    endpoint: ${env:COLLECTOR_HEALTH_ENDPOINT:-127.0.0.1:13133}
  bearertokenauth:
    token: ${env:GATEWAY_TOKEN}

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:COLLECTOR_GRPC_ENDPOINT:-127.0.0.1:4317}
        max_recv_msg_size_mib: 20 # as for HTTP
        auth:
          authenticator: bearertokenauth
      http:
        endpoint: ${env:COLLECTOR_HTTP_ENDPOINT:-127.0.0.1:4318}
        auth:
          authenticator: bearertokenauth

processors:
  memory_limiter:
    check_interval: 1s
    limit_percentage: 80
    spike_limit_percentage: 20
  # A span has to fit a Kafka message, or its whole request is refused.
  transform/kafka_limits:
    trace_statements:
      - statements:
          - truncate_all(span.attributes, 200000)
          - truncate_all(span.attributes, 2000) where Len(String(span.attributes)) > 800000
      - statements:
          - truncate_all(spanevent.attributes, 8000)

exporters:
  kafka:
    brokers: ["${env:KAFKA_BROKER}"]
    tls:
      insecure: ${env:KAFKA_PLAINTEXT:-false}
    traces:
      topic: spanbrake.spans
    metrics:
      topic: spanbrake.metrics
    partition_traces_by_id: true
    producer:
      required_acks: all
      compression: zstd
    retry_on_failure:
      enabled: false # the sender retries
    # A sender is answered once Kafka has its spans, so a router holds nothing that it could lose.
    sending_queue:
      wait_for_result: true
      batch:
        sizer: bytes
        flush_timeout: 20ms
        min_size: 500000
        max_size: 950000 # under a broker's default limit of 1 MB

service:
  extensions: [health_check, bearertokenauth]
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter, transform/kafka_limits]
      exporters: [kafka]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [kafka]
