# The demo agent, its sidecar and Jaeger. With the two Langfuse keys in the environment:
#   docker compose -f collector-config/compose/compose.yaml up --build
# Jaeger is then at http://localhost:16686. Put your own service in the place of `agent`.
name: spanbrake

services:
  agent:
    build:
      context: ../..
      dockerfile: collector-config/compose/Dockerfile
      target: spanbrake
    command: [demo]
    network_mode: service:collector # the sidecar listens on loopback only
    depends_on: [collector] # started after it, and stopped before it
    environment:
      OTEL_SERVICE_NAME: demo-agent
      OTEL_EXPORTER_OTLP_ENDPOINT: http://127.0.0.1:4318
      SPANBRAKE_DESTINATIONS: otlp # the sidecar alone sends to Langfuse
      SPANBRAKE_CAPTURE: ${SPANBRAKE_CAPTURE:-off}
    cap_drop: [ALL]

  collector:
    build:
      context: ../..
      dockerfile: collector-config/compose/Dockerfile
      target: collector
    command:
      - --config=/etc/spanbrake/sidecar.yaml
      - --config=/etc/spanbrake/langfuse.yaml
      - --config=/etc/spanbrake/apm/jaeger.yaml
    depends_on: [jaeger]
    environment:
      LANGFUSE_PUBLIC_KEY: ${LANGFUSE_PUBLIC_KEY:?}
      LANGFUSE_SECRET_KEY: ${LANGFUSE_SECRET_KEY:?}
      LANGFUSE_BASE_URL: ${LANGFUSE_BASE_URL:-https://cloud.langfuse.com}
      GOMEMLIMIT: 300MiB
    volumes:
      - queue:/var/lib/otelcol
    mem_limit: 512m
    read_only: true
    cap_drop: [ALL]
    restart: unless-stopped
    stop_grace_period: 30s

  jaeger:
    image: jaegertracing/jaeger:2.12.0
    ports:
      - 127.0.0.1:16686:16686

volumes:
  queue:
