# From the root of the repository: docker build -f deploy/Dockerfile -t skidway .
FROM python:3.12 AS build
COPY . /source
# Without SKIDWAY_COMPILE=1, a failure to compile would give an image that works, at a fraction of the speed.
RUN python -m venv /opt/skidway && SKIDWAY_COMPILE=1 /opt/skidway/bin/pip install --no-cache-dir /source

FROM python:3.12-slim
COPY --from=build /opt/skidway /opt/skidway
RUN useradd --uid 10001 --user-group --no-create-home skidway \
    && install --directory --owner skidway --group skidway /var/lib/skidway
ENV PATH=/opt/skidway/bin:$PATH \
    SKIDWAY_DATA_DIR=/var/lib/skidway/data \
    SKIDWAY_LISTEN=0.0.0.0:7400
USER 10001:10001
VOLUME /var/lib/skidway
EXPOSE 7400 7500 8400 9092
ENTRYPOINT ["skidway"]
CMD ["serve"]
