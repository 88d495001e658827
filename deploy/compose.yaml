# One container for each service. docs/deploy.md says how to make deploy/.env, which holds the secrets.

x-bus: &bus
  TFDBG_BROKER_BUS_KEY: ${TFDBG_BROKER_BUS_KEY:?make one with `openssl rand -hex 32`, and put it in deploy/.env}
  TFDBG_BROKER_CONTROL_ENDPOINT: tcp://control:6070
  TFDBG_BROKER_HISTORY_ENDPOINT: tcp://history:6071

x-service: &service
  image: tfdbg-broker
  pull_policy: never
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# Each service's heartbeat comes from the loop that does its work, and the gateway reports them all.
x-check: &check
  interval: 10s
  timeout: 5s
  start_period: 30s

services:
  control:
    <<: *service
    command: [serve, control]
    environment:
      <<: *bus
      TFDBG_BROKER_CONTROL_ENDPOINT: tcp://0.0.0.0:6070
      TFDBG_BROKER_POLICY_FILE: /data/policy.json
      TFDBG_BROKER_RECORD: ${TFDBG_BROKER_RECORD:-}
      TFDBG_BROKER_HEALTH: ${TFDBG_BROKER_HEALTH:-}
      TFDBG_BROKER_BREAK_ON: ${TFDBG_BROKER_BREAK_ON:-}
    volumes: ["data:/data"]
    healthcheck:
      <<: *check
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://gateway:6006/healthz?service=control')"]

  history:
    <<: *service
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: [serve, history]
    environment:
      <<: *bus
      TFDBG_BROKER_HISTORY_ENDPOINT: tcp://0.0.0.0:6071
      TFDBG_BROKER_STORE: /data/store
      TFDBG_BROKER_DISK_BUDGET: ${TFDBG_BROKER_DISK_BUDGET:-}
    volumes: ["data:/data"]
    stop_grace_period: 2m
    healthcheck:
      <<: *check
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://gateway:6006/healthz?service=history')"]

  ingest:
    <<: *service
    command: [serve, ingest]
    environment:
      <<: *bus
      TFDBG_BROKER_DEBUGGER_HOST: 0.0.0.0
      TFDBG_BROKER_PROBE_TOKEN: ${TFDBG_BROKER_PROBE_TOKEN:-}
    ports: ["127.0.0.1:6064:6064"]
    # Compose stops it before these, so that all that it has received is stored.
    depends_on: [control, history]
    stop_grace_period: 2m
    healthcheck:
      <<: *check
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://gateway:6006/healthz?service=ingest')"]

  gateway:
    <<: *service
    command: [serve, gateway]
    environment:
      <<: *bus
      TFDBG_BROKER_HOST: 0.0.0.0
      TFDBG_BROKER_STORE: /data/store
      TFDBG_BROKER_TOKEN: ${TFDBG_BROKER_TOKEN:?make one with `openssl rand -hex 32`, and put it in deploy/.env}
    ports: ["127.0.0.1:6006:6006"]
    volumes: ["data:/data"]
    depends_on: [history]
    healthcheck:
      <<: *check
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://localhost:6006/healthz?service=gateway')"]

volumes:
  data:
