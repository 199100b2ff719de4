# Build from the root of the repository:
#   docker build -f collector-config/compose/Dockerfile --target spanbrake -t spanbrake:0.1.0 .

FROM python:3.14-slim AS build
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY exporter exporter
COPY instrumentation instrumentation
RUN python -m venv /opt/spanbrake \
    && /opt/spanbrake/bin/pip install --no-cache-dir ".[serve,postgres]" \
    && mkdir /empty

# The stock Collector, with the configurations and a queue directory that its user can write.
FROM otel/opentelemetry-collector-contrib:0.165.0 AS collector
COPY collector-config /etc/spanbrake
COPY --from=build --chown=10001:10001 /empty /var/lib/otelcol
USER 10001:10001

FROM python:3.14-slim AS spanbrake
COPY --from=build /opt/spanbrake /opt/spanbrake
COPY --from=build --chown=10001:10001 /empty /var/lib/spanbrake
ENV PATH=/opt/spanbrake/bin:$PATH SPANBRAKE_HOME=/var/lib/spanbrake
USER 10001:10001
ENTRYPOINT ["spanbrake"]
CMD ["serve"]
