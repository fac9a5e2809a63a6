# Three brokers on one machine, without TLS, reachable from that machine alone:
#   docker compose -f deploy/compose.yaml up
name: skidway

x-broker: &broker
  image: skidway
  pull_policy: never
  restart: unless-stopped
  stop_grace_period: 60s
  read_only: true
  cap_drop: [ALL]
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8400/readyz')"]
    interval: 5s

x-settings: &settings
  SKIDWAY_VOTERS: 1@broker-1:7400,2@broker-2:7400,3@broker-3:7400
  SKIDWAY_HTTP_LISTEN: 0.0.0.0:8400
  SKIDWAY_KAFKA_LISTEN: 0.0.0.0:9092
  SKIDWAY_INSECURE: "true"

services:
  broker-1:
    <<: *broker
    # The others use the image that this one builds.
    build: {context: .., dockerfile: deploy/Dockerfile}
    pull_policy: build
    environment:
      <<: *settings
      SKIDWAY_NODE_ID: "1"
      SKIDWAY_ADVERTISE: 127.0.0.1:7400
      SKIDWAY_KAFKA_ADVERTISE: 127.0.0.1:9092
      # The same number inside and outside, since both the brokers and the host's clients are given it.
      SKIDWAY_DIRECT_LISTEN: 0.0.0.0:7500
    ports: ["127.0.0.1:7400:7400", "127.0.0.1:8400:8400", "127.0.0.1:9092:9092", "127.0.0.1:7500:7500"]
    volumes: ["broker-1:/var/lib/skidway"]
  broker-2:
    <<: *broker
    depends_on: [broker-1]
    environment:
      <<: *settings
      SKIDWAY_NODE_ID: "2"
      SKIDWAY_ADVERTISE: 127.0.0.1:7401
      SKIDWAY_KAFKA_ADVERTISE: 127.0.0.1:9093
      SKIDWAY_DIRECT_LISTEN: 0.0.0.0:7501
    ports: ["127.0.0.1:7401:7400", "127.0.0.1:8401:8400", "127.0.0.1:9093:9092", "127.0.0.1:7501:7501"]
    volumes: ["broker-2:/var/lib/skidway"]
  broker-3:
    <<: *broker
    depends_on: [broker-1]
    environment:
      <<: *settings
      SKIDWAY_NODE_ID: "3"
      SKIDWAY_ADVERTISE: 127.0.0.1:7402
      SKIDWAY_KAFKA_ADVERTISE: 127.0.0.1:9094
      SKIDWAY_DIRECT_LISTEN: 0.0.0.0:7502
    ports: ["127.0.0.1:7402:7400", "127.0.0.1:8402:8400", "127.0.0.1:9094:9092", "127.0.0.1:7502:7502"]
    volumes: ["broker-3:/var/lib/skidway"]

volumes:
  broker-1:
  broker-2:
  broker-3:
